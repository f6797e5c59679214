#!/usr/bin/env bash
# A backbone trained on synthetic glyphs meets real handwritten digits. Needs no download.
set -euo pipefail
episodes=${EPISODES:-10}

features=$(fsl pretrain | fsl extract-features --dataset digits)

{
  fsl adapt "$features" --method firth --episodes "$episodes"
  fsl adapt "$features" --method lpftfb --episodes "$episodes"
} | fsl benchmark
