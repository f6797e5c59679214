#!/usr/bin/env bash
# A method of your own, tuned on the validation classes, in a paper's table. Needs no download.
set -euo pipefail

fsl pretrain | fsl benchmark --method "$(dirname "$0")/own_method.py:ShrunkenMeans" \
  --tune shrink=0,0.5,0.9 --method protonet --method simpleshot --method rfs --method ptmap \
  --shot 1 --shot 5 --episodes "${EPISODES:-600}" --layout paper --format latex
