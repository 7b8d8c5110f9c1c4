"""Operations that treat each element alone."""

from gradsight.ops.op import Trait, define

_EACH = Trait.ELEMENTWISE
_STAIRS = _EACH | Trait.STEP | Trait.STAIRCASE

exp = define("exp", _EACH)
log = define("log", _EACH)
sin = define("sin", _EACH)
cos = define("cos", _EACH)
sqrt = define("sqrt", _EACH)
tanh = define("tanh", _EACH | Trait.SATURATING)
sign = define("sign", _EACH | Trait.STEP, "sgn")
round = define("round", _STAIRS, "rint", "around")
floor = define("floor", _STAIRS)
ceil = define("ceil", _STAIRS)
trunc = define("trunc", _STAIRS, "fix")
