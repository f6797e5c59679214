#!/usr/bin/env bash
# FBR's lambda, chosen on the validation classes and evaluated once on the novel ones. Needs no download.
set -euo pipefail

fsl pretrain | fsl benchmark --method cosine --method firth --shot 1 --way 20 --episodes "${EPISODES:-300}" \
  --tune firth -o firth.html
