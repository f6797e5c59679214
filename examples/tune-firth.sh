#!/usr/bin/env bash
# Chooses the weight of the Firth penalty on the validation classes, and evaluates it once on the
# novel classes. Needs no download.
set -euo pipefail

fsl pretrain | fsl benchmark --method cosine --method firth --shot 1 --way 20 --episodes "${EPISODES:-300}" \
  --tune firth -o firth.html
