# Builds each cell of matrix.toml on a runner of its own, and adds the wheels to an index on GitHub Pages.
# The wheels themselves go into GitHub Releases, one release for each.
name: Nightly

on:
  schedule:
    - cron: "23 2 * * *"
  workflow_dispatch:
    inputs:
      mode:
        description: Build what has changed, build everything, or only run gate 1
        type: choice
        options: [changed, force, plan-only]
        default: changed

permissions: {}

# One run at a time, since each adds to the index that the last one left.
concurrency:
  group: nightly

defaults:
  run:
    shell: bash # Named, for pipefail.

env:
  MODE: ${{ inputs.mode || 'changed' }}
  STORE: releases # Or pages, which holds 1 GB: about six wheels, so set KEEP to 1.
  KEEP: 5 # Releases of each profile, and as many nightlies.
  GH_REPO: ${{ github.repository }}

jobs:
  list:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: read
    outputs:
      cells: ${{ steps.list.outputs.cells }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Install vllm-kiln
        run: &install |
          pipx run uv sync --frozen --no-dev
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - name: List the cells
        id: list
        run: |
          cells=$(vllm-kiln matrix --list --json | jq --compact-output '[.cells[].name]')
          echo "cells=$cells" >> "$GITHUB_OUTPUT"

  cell:
    name: ${{ matrix.cell }}
    needs: list
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        cell: ${{ fromJSON(needs.list.outputs.cells) }}
    env:
      CELL: ${{ matrix.cell }}
      # Compiled units, the chosen toolchain, and the last wheel with the record of its inputs.
      KEPT: |
        ~/.cache/vllm-kiln/ccache
        ~/.cache/vllm-kiln/cubins
        ~/.cache/vllm-kiln/costs
        ~/.cache/vllm-kiln/pins
        dist/matrix
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Make room for the 16 GiB that a build needs
        if: runner.environment == 'github-hosted'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - name: Install vllm-kiln
        run: *install
      - id: restore
        uses: actions/cache/restore@v5
        with:
          path: ${{ env.KEPT }}
          key: kiln/${{ matrix.cell }}/${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: kiln/${{ matrix.cell }}/
      - name: Run the cell
        id: cell
        # Short of the job's six hours, so that the finished units are saved and the next run goes on from them.
        timeout-minutes: 330
        run: |
          options=(--only "$CELL" --junit report/junit.xml --json)
          [[ $MODE == changed ]] || options+=("--$MODE")
          mkdir -p report
          vllm-kiln matrix "${options[@]}" | tee report/report.json
          jq --raw-output '"status=" + .cells[0].status' report/report.json >> "$GITHUB_OUTPUT"
      - name: Save the cache, after a failure too
        if: ${{ !cancelled() && (failure() || steps.cell.outputs.status == 'built') && steps.cell.outcome != 'skipped' }}
        uses: actions/cache/save@v5
        with:
          path: ${{ env.KEPT }}
          key: ${{ steps.restore.outputs.cache-primary-key }}
      - name: Hand the wheel to the index
        if: ${{ !cancelled() && (steps.cell.outputs.status == 'built' || steps.cell.outputs.status == 'unchanged') }}
        uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.cell }}
          path: dist/matrix
          compression-level: 0
          retention-days: 3
          overwrite: true
      - name: Keep the reports and logs
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: report-${{ matrix.cell }}
          path: |
            report
            dist/matrix/*/*.log
          retention-days: 14
          overwrite: true

  index:
    needs: cell
    # After a failed cell too, so that the good ones are published.
    if: ${{ !cancelled() && needs.cell.result != 'skipped' && inputs.mode != 'plan-only' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
      pages: read
    outputs:
      uploaded: ${{ steps.upload.outcome == 'success' }}
      in-releases: ${{ steps.hand-over.outcome == 'success' }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Install vllm-kiln
        run: *install
      - uses: actions/download-artifact@v8
        with:
          pattern: wheel-*
          path: results
          merge-multiple: true
      - id: pages
        uses: actions/configure-pages@v6
      # A deployment replaces the whole site, and a cache may be evicted, so the index's record comes from the site.
      - name: Fetch the published index
        if: hashFiles('results/**/*.whl') != ''
        env:
          SITE: ${{ steps.pages.outputs.base_url }}
        run: |
          fetch() { curl --silent --show-error --location --retry 5 --create-dirs "$@"; }
          status=$(fetch --write-out '%{http_code}' --output site/kiln-index.json "$SITE/kiln-index.json")
          case $status in
            200) ;;
            404) rm -r site; exit ;;
            *) echo "$SITE answered $status, and publishing now would lose its wheels." >&2; exit 1 ;;
          esac
          # Wheels that are in Releases and stay there are not needed.
          stored=$(jq --raw-output '.wheel_url // ""' site/kiln-index.json)
          [[ $stored && $STORE == releases ]] && exit 0
          jq --raw-output '.listed as $listed | .history[] | select($listed[.sha256]) | "\(.sha256) \(.name)"' \
            site/kiln-index.json | while read -r sha256 wheel; do
            hash=${sha256:0:16}
            from=${stored/'{hash}'/$hash}
            for file in "$wheel" "$wheel.metadata" kiln.lock manifest.json; do
              fetch --fail --output "site/files/$hash/$file" "${from:-$SITE/files/$hash}/${file//+/%2B}"
            done
            sha256sum --check <<< "$sha256  site/files/$hash/$wheel"
          done
      - name: Add the wheels
        if: hashFiles('results/**/*.whl') != ''
        env:
          SITE: ${{ steps.pages.outputs.base_url }}
          GH_TOKEN: ${{ github.token }}
        run: |
          options=(results --out site --keep "$KEEP" --base-url "$SITE")
          case $STORE in
            pages) vllm-kiln index "${options[@]}" --wheel-url '' --grace 0 ;;
            releases)
              # A wheel whose release someone has deleted leaves the index.
              if [[ -f site/kiln-index.json ]]; then
                tags=$(gh release list --exclude-drafts --limit 100000 --json tagName)
                gone=$(jq --raw-output --argjson tags "$tags" 'select(.wheel_url) | .listed | keys[]
                  | select("wheel-" + .[:16] | IN($tags[].tagName) | not)' site/kiln-index.json)
                for sha256 in $gone; do options+=(--gone "$sha256"); done
              fi
              vllm-kiln index "${options[@]}" --wheel-url "$GITHUB_SERVER_URL/$GH_REPO/releases/download/wheel-{hash}"
              mv site/files stored
              cp site/kiln-index.json stored ;;
            *) echo "STORE is '$STORE'. Set it to releases or pages." >&2; exit 1 ;;
          esac
          megabytes=$(du --summarize --block-size=MB site | cut --delimiter=M --fields=1)
          if (( megabytes > 1000 )); then
            echo "The index takes $megabytes MB, and Pages holds 1 GB. Set STORE to releases, or lower KEEP." >&2
            exit 1
          fi
      - id: hand-over
        if: hashFiles('stored/kiln-index.json') != ''
        uses: actions/upload-artifact@v7
        with:
          name: stored
          path: stored
          compression-level: 0
          retention-days: 3
          overwrite: true
      - id: upload
        if: hashFiles('site/index.html') != ''
        uses: actions/upload-pages-artifact@v5
        with:
          path: site

  # The jobs that can write run no code of vllm-kiln or of vLLM.
  store:
    needs: index
    if: ${{ !cancelled() && needs.index.outputs.in-releases == 'true' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: write
    outputs:
      dropped: ${{ steps.store.outputs.dropped }}
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: stored
          path: stored
      - name: Put each new wheel in a release
        id: store
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          releases=$(gh release list --limit 100000 --json tagName,isDraft)
          jq --raw-output '.listed as $listed | .history[] | select($listed[.sha256])
            | "\(.sha256) \(.name) \($listed[.sha256] | .commit // .vllm)"' stored/kiln-index.json \
            | while read -r sha256 wheel source; do
            hash=${sha256:0:16}
            [[ -d stored/$hash ]] || continue
            is_draft=$(jq --arg tag "wheel-$hash" 'first(.[] | select(.tagName == $tag)).isDraft' <<< "$releases")
            # A run that was stopped leaves a draft.
            [[ $is_draft != true ]] || gh release delete "wheel-$hash" --yes < /dev/null
            [[ $is_draft == false ]] || gh release create "wheel-$hash" "stored/$hash"/* --prerelease --latest=false \
              --title "$wheel" --notes "Made from vLLM $source. Its SHA-256 is $sha256." < /dev/null
            # GitHub renames some files unasked, and hides those of a private repository.
            for file in "$wheel" "$wheel.metadata"; do
              curl --silent --show-error --location --fail --retry 5 --retry-all-errors --output served \
                "$GITHUB_SERVER_URL/$GH_REPO/releases/download/wheel-$hash/${file//+/%2B}"
              cmp served "stored/$hash/$file"
            done
          done
          # Only what this index has published, and has let go.
          dropped=$(jq --raw-output --argjson releases "$releases" '(.listed + .leaving) as $kept
            | [.history[].sha256 | select($kept[.] | not) | "wheel-" + .[:16] | select(IN($releases[].tagName))]
            | join(" ")' stored/kiln-index.json)
          echo "dropped=$dropped" >> "$GITHUB_OUTPUT"

  deploy:
    needs: [index, store]
    if: >-
      ${{ !cancelled() && needs.index.outputs.uploaded == 'true'
      && (needs.store.result == 'success' || needs.index.outputs.in-releases != 'true') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v5

  # Last, so that no page links to a wheel that is gone.
  prune:
    needs: [store, deploy]
    if: ${{ !cancelled() && needs.deploy.result == 'success' && needs.store.outputs.dropped != '' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
    steps:
      - name: Delete the releases of dropped wheels
        env:
          GH_TOKEN: ${{ github.token }}
          DROPPED: ${{ needs.store.outputs.dropped }}
        run: |
          for tag in $DROPPED; do gh release delete "$tag" --cleanup-tag --yes; done
