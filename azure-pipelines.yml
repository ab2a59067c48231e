# docs/how-to/nightly.md says how to adopt this. The settings are in nightly.toml.
trigger: none
pr: none

# Azure may stop this while nobody in the organization signs in.
schedules:
  - cron: "17 6 * * *"
    displayName: Nightly
    branches:
      include: [main]
    always: "true"

parameters:
  - name: channel
    displayName: Where a manual run publishes
    type: string
    values: [dev, nightly]
    default: dev
  - name: python
    displayName: Pythons, with commas
    type: string
    default: all
  - name: torch
    displayName: torch branches, with commas
    type: string
    default: all
  - name: gfx
    displayName: GPU families, with commas
    type: string
    default: all
  - name: project
    displayName: Projects, with commas, or all of the night's
    type: string
    default: all

variables:
  ${{ if eq(variables['Build.Reason'], 'Schedule') }}:
    CHANNEL: nightly
  ${{ if ne(variables['Build.Reason'], 'Schedule') }}:
    CHANNEL: ${{ parameters.channel }}
  # Set to "yes" to publish families whose tests are off or that have no runner. They are marked as untested.
  ALLOW_UNTESTED: ""
  AWS_DEFAULT_REGION: us-east-2
  APEX_WHEELS_CONFIG: nightly.toml
  # Inside the checkout, which the next job cleans, so that a self-hosted agent's disk does not fill.
  APEX_WHEELS_CACHE: .cache
  UV_CACHE_DIR: $(Build.SourcesDirectory)/.cache/uv
  APEX_WHEELS_LOCK: lock.json
  AWS_RETRY_MODE: standard
  AWS_MAX_ATTEMPTS: "10"
  UV_HTTP_RETRIES: "10"

pool: # of every job but smoke
  vmImage: ubuntu-24.04

# A stage holds at most 256 jobs, so each matrix has a stage of its own.
stages:
  - stage: lock
    jobs:
      - job: lock
        timeoutInMinutes: "120" # it may wait for an upstream
        steps:
          - template: .azure/setup.yml
          # The variable PROJECTS, if it is set, stands in for matrix.projects of the settings.
          - bash: |
              [ "$CHOSEN" != all ] || CHOSEN=${PROJECTS:-}
              APEX_WHEELS_LOCK='' invoke lock ${CHOSEN:+--project "$CHOSEN"} \
                --python "$PYTHONS" --torch "$BRANCHES" --gfx "$FAMILIES" --out lock.json
            displayName: Freeze the night's inputs
            env:
              CHOSEN: ${{ parameters.project }}
              PYTHONS: ${{ parameters.python }}
              BRANCHES: ${{ parameters.torch }}
              FAMILIES: ${{ parameters.gfx }}
          - bash: invoke matrix --ci azure --channel "$CHANNEL"
            name: matrix
            displayName: Group the cells into jobs
          # Not after a failure: an artifact cannot be replaced, so the job could never be rerun.
          - task: PublishPipelineArtifact@1
            retryCountOnTaskFailure: 3
            inputs:
              artifact: lock
              targetPath: lock.json

  - stage: build
    dependsOn: lock
    jobs:
      - job: build
        timeoutInMinutes: "355"
        strategy:
          matrix: $[ stageDependencies.lock.lock.outputs['matrix.build'] ]
        steps:
          - template: .azure/setup.yml
            parameters:
              pythons: $(JOB_PYTHON)
              projects: $(JOB_PROJECTS)
          - task: DownloadPipelineArtifact@2
            retryCountOnTaskFailure: 3
            inputs:
              artifactName: lock
              targetPath: $(Build.SourcesDirectory)
          - task: Cache@2
            continueOnError: true
            inputs:
              path: .cache/ccache
              key: objects | "$(JOB_NAME)" | "$(Build.BuildId)"
              restoreKeys: objects | "$(JOB_NAME)"
          - bash: >-
              mkdir -p .cache/ccache &&
              invoke build --torch "$JOB_TORCH" --gfx "$JOB_GFX" --project "$JOB_PROJECTS" --no-smoke
            displayName: Build and audit
            timeoutInMinutes: "330" # leaves time to keep the logs
          - bash: find .work/dist -name last-good -prune -exec rm -r {} +
            displayName: Leave out the wheels of earlier builds
            condition: always()
          # An artifact cannot be replaced, so each attempt has its own.
          - task: PublishPipelineArtifact@1
            displayName: Keep wheels, manifests and logs
            condition: always()
            retryCountOnTaskFailure: 3
            inputs:
              artifact: build-$(JOB_NAME)@$(System.JobAttempt)
              targetPath: .work/dist

  - stage: staging
    dependsOn: [lock, build]
    condition: and(not(canceled()), succeeded('lock'))
    jobs:
      - job: staging
        timeoutInMinutes: "60"
        steps:
          - template: .azure/setup.yml
          - template: .azure/collect.yml
            parameters:
              artifacts: build-*
          - template: .azure/with-aws.yml
            parameters:
              channel: ${{ variables.CHANNEL }}
              title: Stage every audited wheel
              command: invoke publish "--$CHANNEL" --staging --with-torch

  - stage: smoke
    dependsOn: [lock, staging]
    condition: and(not(canceled()), succeeded('lock'), ne(dependencies.lock.outputs['lock.matrix.smoke'], '{}'))
    jobs:
      - job: smoke
        timeoutInMinutes: "100"
        strategy:
          matrix: $[ stageDependencies.lock.lock.outputs['matrix.smoke'] ]
        pool:
          name: $(JOB_RUNNER)
        workspace:
          clean: all
        steps:
          - template: .azure/setup.yml
            parameters:
              pythons: $(JOB_PYTHON)
              projects: $(JOB_PROJECTS)
          - template: .azure/collect.yml
            parameters:
              artifacts: build-$(JOB_NAME)*
          - bash: invoke smoke --torch "$JOB_TORCH" --gfx "$JOB_GFX"
            displayName: Test on the GPU
            timeoutInMinutes: "90"
          - bash: find .work/dist -name '*.whl' -delete
            displayName: Leave out the wheels, which the build has kept
            condition: always()
          - task: PublishPipelineArtifact@1
            displayName: Keep verdicts and logs
            condition: always()
            retryCountOnTaskFailure: 3
            inputs:
              artifact: smoke-$(JOB_NAME)@$(System.JobAttempt)
              targetPath: .work/dist

  - stage: publish
    dependsOn: [lock, build, staging, smoke]
    condition: and(not(canceled()), succeeded('lock'))
    jobs:
      - job: publish
        timeoutInMinutes: "60"
        steps:
          - template: .azure/setup.yml
          - template: .azure/collect.yml
            parameters:
              artifacts: "*@*"
          - template: .azure/with-aws.yml
            parameters:
              channel: ${{ variables.CHANNEL }}
              title: Publish each wheel that passed
              # The diff may need these keys too. It fetches from the origins, which must not hold up publishing.
              command: |
                timeout --kill-after=30 600 invoke diff "$CHANNEL" lock.json --markdown > changes.md ||
                  echo "The changes could not be listed; see the log." > changes.md
                invoke publish "--$CHANNEL" --with-torch ${ALLOW_UNTESTED:+--allow-untested}
          - bash: invoke status --require-tests --junit cells.xml --markdown > summary.md
            displayName: Reconcile the planned cells with the finished ones
            condition: always()
          - bash: |
              cat changes.md >> summary.md
              echo "##vso[task.uploadsummary]$PWD/summary.md"
            displayName: Show the grid and the changes
            condition: always()
          - task: PublishTestResults@2
            condition: always()
            inputs:
              testResultsFormat: JUnit
              testResultsFiles: |
                cells.xml
                .work/dist/**/smoke.xml
                .work/dist/**/junit-*.xml

  - stage: report
    dependsOn: [lock, build, staging, smoke, publish]
    condition: eq(variables['Build.Reason'], 'Schedule') # whatever became of the other stages
    jobs:
      - job: report
        timeoutInMinutes: "10"
        variables:
          LOCK_RESULT: $[ stageDependencies.lock.lock.result ]
          BUILD_RESULT: $[ stageDependencies.build.build.result ]
          STAGING_RESULT: $[ stageDependencies.staging.staging.result ]
          SMOKE_RESULT: $[ stageDependencies.smoke.smoke.result ]
          PUBLISH_RESULT: $[ stageDependencies.publish.publish.result ]
        steps:
          - checkout: self
          - bash: .ci/tell-owner
            displayName: Tell the owner of trouble
            env:
              RESULTS: >-
                lock=$(LOCK_RESULT) build=$(BUILD_RESULT) staging=$(STAGING_RESULT)
                smoke=$(SMOKE_RESULT) publish=$(PUBLISH_RESULT)
              TOKEN: $(System.AccessToken)
              HEARTBEAT_URL: $(HEARTBEAT_URL)
