name: Set up a job of the nightly
description: Installs apex-wheels, and what the job's cells need.
inputs:
  pythons:
    description: The cells' Pythons, with commas
    default: ""
  projects:
    description: The lock's projects, with commas
    default: ""
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.12"
    - run: .ci/prepare-runner "$PYTHONS" "$LOCKED_PROJECTS"
      shell: bash
      env:
        PYTHONS: ${{ inputs.pythons }}
        LOCKED_PROJECTS: ${{ inputs.projects }}
