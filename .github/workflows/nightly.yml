# docs/how-to/nightly.md says how to adopt this. The settings are in nightly.toml.
name: Nightly

on:
  # GitHub turns this off in a new fork, and in a public repository after 60 days without activity.
  schedule:
    - cron: "17 6 * * *"
  workflow_dispatch:
    inputs:
      channel:
        description: Where to publish
        type: choice
        options: [dev, nightly]
        default: dev
      python:
        description: Pythons, with commas
        default: all
      torch:
        description: torch branches, with commas
        default: all
      gfx:
        description: GPU families, with commas
        default: all
      project:
        description: Projects, with commas, if not the night's
        default: ""

permissions:
  contents: read

concurrency: nightly-${{ inputs.channel || 'nightly' }}

defaults:
  run:
    shell: bash

env:
  CHANNEL: ${{ inputs.channel || 'nightly' }}
  ROLE: ${{ inputs.channel == 'dev' && vars.AWS_ROLE_DEV || inputs.channel != 'dev' && vars.AWS_ROLE_NIGHTLY || '' }}
  PROJECTS: ${{ inputs.project || vars.PROJECTS }} # if empty, matrix.projects of the settings
  # Set to "yes" to publish families whose tests are off or that have no runner. They are marked as untested.
  ALLOW_UNTESTED: ""
  APEX_WHEELS_CONFIG: nightly.toml
  # Inside the checkout, which the next job cleans, so that a self-hosted runner's disk does not fill.
  APEX_WHEELS_CACHE: .cache
  UV_CACHE_DIR: ${{ github.workspace }}/.cache/uv
  APEX_WHEELS_LOCK: lock.json
  AWS_RETRY_MODE: standard
  AWS_MAX_ATTEMPTS: 10
  UV_HTTP_RETRIES: 10

jobs:
  lock:
    # A copy of the repository that has no role to publish with builds nothing at night.
    if: github.event_name != 'schedule' || vars.AWS_ROLE_NIGHTLY != ''
    runs-on: ${{ vars.BUILD_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 120 # it may wait for an upstream
    outputs:
      build: ${{ steps.matrix.outputs.build }}
      smoke: ${{ steps.matrix.outputs.smoke }}
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/setup
      - name: Freeze the night's inputs
        run: >-
          invoke lock ${PROJECTS:+--project "$PROJECTS"}
          --python "$PYTHONS" --torch "$BRANCHES" --gfx "$FAMILIES" --out lock.json
        env:
          APEX_WHEELS_LOCK: ""
          PYTHONS: ${{ inputs.python || 'all' }}
          BRANCHES: ${{ inputs.torch || 'all' }}
          FAMILIES: ${{ inputs.gfx || 'all' }}
      - name: Group the cells into jobs
        id: matrix
        run: invoke matrix --ci github --channel "$CHANNEL"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: lock
          path: lock.json
          overwrite: true

  build:
    name: build ${{ matrix.name }}
    needs: lock
    runs-on: ${{ vars.BUILD_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 355
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.lock.outputs.build) }}
    env:
      JOB_TORCH: ${{ matrix.torch }}
      JOB_GFX: ${{ matrix.gfx }}
      JOB_PROJECTS: ${{ matrix.projects }}
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/setup
        with:
          pythons: ${{ matrix.python }}
          projects: ${{ matrix.projects }}
      - uses: actions/download-artifact@v7
        with:
          name: lock
      - uses: actions/cache/restore@v5
        with:
          path: .cache/*ccache
          key: objects/${{ matrix.name }}/${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: objects/${{ matrix.name }}/
      - name: Build and audit
        run: invoke build --torch "$JOB_TORCH" --gfx "$JOB_GFX" --project "$JOB_PROJECTS" --no-smoke
        timeout-minutes: 330 # leaves time to keep the logs
      - name: Keep wheels, manifests and logs
        uses: actions/upload-artifact@v6
        if: always()
        with:
          name: build-${{ matrix.name }}
          path: |
            .work/dist
            !.work/dist/**/last-good/**
          overwrite: true
          include-hidden-files: true
          retention-days: 14
      - name: Cut the compiler cache to this job's share
        if: always()
        run: .github/trim-cache "$CACHE_GB" "$JOBS" .cache/*ccache
        env:
          CACHE_GB: ${{ vars.CACHE_GB || 10 }}
          JOBS: ${{ strategy.job-total }}
      - uses: actions/cache/save@v5
        if: always() && env.CHANNEL != 'dev' # an experiment would push the nights' caches out
        with:
          path: .cache/*ccache
          key: objects/${{ matrix.name }}/${{ github.run_id }}-${{ github.run_attempt }}

  # This job and publish attest the wheels. A build job must not: it runs upstream's code, and the token that signs
  # would also give it the AWS role.
  stage:
    needs: [lock, build]
    if: ${{ !cancelled() && needs.lock.result == 'success' }}
    runs-on: ${{ vars.PUBLISH_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 60
    permissions:
      contents: read
      id-token: write
      attestations: write
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/setup
      - uses: actions/download-artifact@v7
        with:
          name: lock
      - uses: actions/download-artifact@v7
        with:
          pattern: build-*
          path: .work/dist
          merge-multiple: true
      - name: Attest which run made the wheels
        id: attest
        uses: actions/attest@v4
        if: vars.ATTEST != 'false'
        continue-on-error: true # the report job tells the owner
        with:
          subject-path: .work/dist/**/*.whl
      - uses: aws-actions/configure-aws-credentials@v6
        if: env.ROLE != ''
        with:
          role-to-assume: ${{ env.ROLE }}
          aws-region: ${{ vars.AWS_REGION || 'us-east-2' }}
      - name: Stage every audited wheel
        run: invoke publish "--$CHANNEL" --staging --with-torch ${BUNDLE:+--attestation "$BUNDLE"}
        env:
          BUNDLE: ${{ steps.attest.outputs.bundle-path }}

  smoke:
    name: smoke ${{ matrix.name }}
    needs: [lock, stage]
    if: ${{ !cancelled() && needs.lock.result == 'success' && needs.lock.outputs.smoke != '[]' }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 100
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.lock.outputs.smoke) }}
    env:
      JOB_TORCH: ${{ matrix.torch }}
      JOB_GFX: ${{ matrix.gfx }}
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/setup
        with:
          pythons: ${{ matrix.python }}
          projects: ${{ matrix.projects }}
      - uses: actions/download-artifact@v7
        with:
          name: lock
      - uses: actions/download-artifact@v7
        with:
          pattern: build-${{ matrix.name }}*
          path: .work/dist
          merge-multiple: true
      - name: Test on the GPU
        run: invoke smoke --torch "$JOB_TORCH" --gfx "$JOB_GFX"
        timeout-minutes: 90
      - name: Keep verdicts and logs
        uses: actions/upload-artifact@v6
        if: always()
        with:
          name: smoke-${{ matrix.name }}
          path: |
            .work/dist
            !.work/dist/**/*.whl
            !.work/dist/**/last-good/**
          overwrite: true
          include-hidden-files: true
          retention-days: 14

  publish:
    needs: [lock, build, stage, smoke]
    if: ${{ !cancelled() && needs.lock.result == 'success' }}
    runs-on: ${{ vars.PUBLISH_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 60
    outputs:
      attestation: ${{ steps.attest.outcome }}
    permissions:
      contents: read
      id-token: write
      attestations: write
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/setup
      - uses: actions/download-artifact@v7
        with:
          name: lock
      - uses: actions/download-artifact@v7
        with:
          pattern: build-*
          path: .work/dist
          merge-multiple: true
      - name: Lay the verdicts over the builds
        uses: actions/download-artifact@v7
        with:
          pattern: smoke-*
          path: .work/dist
          merge-multiple: true
      - name: Attest which run made the wheels
        id: attest
        uses: actions/attest@v4
        if: vars.ATTEST != 'false'
        continue-on-error: true # the report job tells the owner
        with:
          subject-path: .work/dist/**/*.whl
      - uses: aws-actions/configure-aws-credentials@v6
        if: env.ROLE != ''
        with:
          role-to-assume: ${{ env.ROLE }}
          aws-region: ${{ vars.AWS_REGION || 'us-east-2' }}
      - name: Publish each wheel that passed
        run: >-
          invoke publish "--$CHANNEL" --with-torch
          ${ALLOW_UNTESTED:+--allow-untested} ${BUNDLE:+--attestation "$BUNDLE"}
        env:
          BUNDLE: ${{ steps.attest.outputs.bundle-path }}
      - name: Reconcile the planned cells with the finished ones
        if: always()
        run: invoke status --require-tests --junit cells.xml --markdown >> "$GITHUB_STEP_SUMMARY"
      - name: Say what changed since each cell's last good night
        if: always()
        continue-on-error: true
        timeout-minutes: 10
        run: invoke diff "$CHANNEL" lock.json --markdown >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: junit
          path: |
            cells.xml
            .work/dist/**/smoke.xml
            .work/dist/**/junit-*.xml
          include-hidden-files: true
          overwrite: true

  report:
    needs: [lock, build, stage, smoke, publish]
    if: always() && github.event_name == 'schedule' && needs.lock.result != 'skipped'
    runs-on: ${{ vars.REPORT_RUNNER || 'ubuntu-24.04' }} # not one of the machines whose failure it reports
    timeout-minutes: 10
    permissions:
      contents: read
      issues: write
    steps:
      - uses: actions/checkout@v6
      - name: Tell the owner of trouble
        run: .ci/tell-owner
        env:
          RESULTS: >-
            lock=${{ needs.lock.result }} build=${{ needs.build.result }} stage=${{ needs.stage.result }}
            smoke=${{ needs.smoke.result }} publish=${{ needs.publish.result }}
            attestation=${{ needs.publish.outputs.attestation }}
          TOKEN: ${{ github.token }}
          NIGHT_OWNER: ${{ vars.NIGHT_OWNER }}
          HEARTBEAT_URL: ${{ secrets.HEARTBEAT_URL }}
