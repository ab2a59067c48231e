# The first steps of every job of azure-pipelines.yml.
parameters:
  - name: pythons
    default: ""
  - name: projects
    default: ""

steps:
  - checkout: self
    clean: "true"
  - task: UsePythonVersion@0
    inputs:
      versionSpec: "3.12"
  - bash: .ci/prepare-runner "$PYTHONS" "$LOCKED_PROJECTS"
    displayName: Install apex-wheels
    retryCountOnTaskFailure: "2"
    env:
      PYTHONS: ${{ parameters.pythons }}
      LOCKED_PROJECTS: ${{ parameters.projects }}
