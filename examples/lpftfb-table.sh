#!/usr/bin/env bash
# LP-FT-FB's two tables at full size, for a GPU: lpftfb-table.sh MINI_FOLDER CUB_FOLDER
set -euo pipefail

backbone=$(fsl pretrain --dataset mini --data "$1" --recipe s2m2)

fsl benchmark "$backbone" --suite lpftfb-table1 --dataset cub --data "$2"
fsl benchmark "$backbone" --suite lpftfb-table2
