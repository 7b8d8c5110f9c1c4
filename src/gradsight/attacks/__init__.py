"""Searches of a threat model, for any callable that maps a batch to one score per class."""

from gradsight.attacks.auto_pgd import auto_pgd
from gradsight.attacks.eot import EOT
from gradsight.attacks.pgd import fgsm, pgd
from gradsight.attacks.search import AttackResult
from gradsight.attacks.square import square

__all__ = ["EOT", "AttackResult", "auto_pgd", "fgsm", "pgd", "square"]
