"""Pretraining: one loss a file, and one training loop for all."""

from fslcli.recipes.ce import CrossEntropy
from fslcli.recipes.ier import Ier
from fslcli.recipes.protonet import Protonet
from fslcli.recipes.recipe import Recipe
from fslcli.recipes.s2m2 import S2m2
from fslcli.recipes.skd import Skd

RECIPES: dict[str, type[Recipe]] = {
    "ce": CrossEntropy,
    "skd": Skd,
    "ier": Ier,
    "s2m2": S2m2,
    "protonet": Protonet,
}
