# Publishes a tag's images, chart and wheel. docs/compatibility.md has the steps and the settings that it needs.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
env:
  REGISTRY: ${{ vars.IMAGE_REGISTRY }}

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - name: The tag is the version
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - run: .ci/run

  images:
    needs: check
    runs-on: ubuntu-latest
    strategy:
      matrix:
        include:
          - {image: rljob-operator, folder: operator, target: operator}
          - {image: rljob-worker, folder: worker_image, target: worker}
          - {image: rljob-worker-vllm, folder: worker_image, target: vllm}
          - {image: rljob-worker-sglang, folder: worker_image, target: sglang}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for CUDA's libraries
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache
      - name: Build and push
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          image=$REGISTRY/${{ matrix.image }}:${GITHUB_REF_NAME#v}
          docker build -f ${{ matrix.folder }}/Dockerfile --target ${{ matrix.target }} -t "$image" .
          docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          docker push "$image"

  chart-and-wheel:
    needs: images
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - name: Build
        run: |
          pipx run build
          yq --inplace '.imageRegistry = strenv(REGISTRY)' charts/rljob/values.yaml
          helm package charts/rljob --destination dist
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          helm registry login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          helm push dist/rljob-*.tgz "oci://$REGISTRY/charts"
          gh release create "$GITHUB_REF_NAME" --generate-notes dist/*
