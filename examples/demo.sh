#!/usr/bin/env bash
# Both papers' methods and their baselines on the built-in, synthetic glyphs. Needs no download.
set -euo pipefail
episodes=${EPISODES:-8}

labels=$(fsl pretrain | fsl extract-features | fsl pseudolabel --way 5 --shot 1 --episodes "$episodes")

fsl benchmark "$labels" --against first \
  --method logistic --method firth --method lpftfb --method labelhalluc --method felmi
