#!/usr/bin/env bash
# FeLMi's Table 5 at full size, for a GPU: felmi-table.sh cifar-fs|fc100|mini DATA_FOLDER
set -euo pipefail

fsl pretrain --dataset "$1" --data "$2" --recipe ier --set distill.generations=1 |
  fsl extract-features |
  fsl pseudolabel --way 5 --shot 5 --episodes 600 |
  fsl benchmark --suite felmi-table5
