"""NumPy's elementwise functions, statistics, calculus and signals that are made of simpler operations."""

import math
from typing import Any

import numpy as np

from gradsight import ops
from gradsight.ops import Array
from gradsight.source.library.arranging import asarray, ndarray
from gradsight.source.library.table import describe, equivalent, unsupported


@equivalent(np.clip, ndarray.clip, result="array")
def clip(x: Array, a_min: Array = None, a_max: Array = None, min: Array = None, max: Array = None) -> Array:
    return ops.clip(x, a_min if min is None else min, a_max if max is None else max)


@equivalent(np.round, np.around, ndarray.round, result="array")
def round_(x: Array, decimals: int = 0) -> Array:
    return ops.round(x * 10.0**decimals) / 10.0**decimals


@equivalent(np.deg2rad, np.radians, math.radians, result="each")
def radians(x: Array) -> Array:
    return ops.multiply(x, math.pi / 180)


@equivalent(np.rad2deg, np.degrees, math.degrees, result="each")
def degrees(x: Array) -> Array:
    return ops.multiply(x, 180 / math.pi)


@equivalent(np.sinc, result="array")
def sinc(x: Array) -> Array:
    angle = ops.multiply(x, math.pi)
    near = np.abs(angle) < 1e-3  # the quotient's derivative cancels there, so the series stands in
    safe = np.where(near, 1.0, angle)
    return np.where(near, 1 - angle**2 / 6 + angle**4 / 120, np.sin(safe) / safe)


@equivalent(np.copysign, math.copysign, result="each")
def copysign(x: Array, sign: Array) -> Array:
    return np.abs(x) * (1 - 2 * ops.indicator(np.signbit(sign), x))


@equivalent(np.heaviside, result="each")
def heaviside(x: Array, at_zero: Array) -> Array:
    return np.where(np.equal(x, 0), at_zero, ops.indicator(np.greater(x, 0), x))


@equivalent(np.fmax, result="each")
def fmax(a: Array, b: Array) -> Array:
    return np.maximum(np.where(np.isnan(a), b, a), np.where(np.isnan(b), a, b))


@equivalent(np.fmin, result="each")
def fmin(a: Array, b: Array) -> Array:
    return -fmax(np.negative(a), np.negative(b))


def replacements(x: Array, **options: Any) -> Array:
    return np.nan_to_num(x, **options)


describe(replacements, constant=True, result="array")


@equivalent(np.nan_to_num, result="array")
def nan_to_num(x: Array, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    return np.where(np.isfinite(x), x, replacements(x, nan=nan, posinf=posinf, neginf=neginf))


def _with_dtype(op: ops.Op) -> Any:
    def reduced(x: Array, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Array:
        return op(asarray(x, dtype), axis, keepdims)

    return reduced


def _reducing(op: ops.Op) -> Any:
    return lambda x, axis=0, keepdims=False: op(x, axis, keepdims)


def _outer(op: ops.Op) -> Any:
    return lambda a, b: op(ops.reshape(a, np.shape(a) + (1,) * np.ndim(b)), b)


for _op in (ops.sum, ops.mean, ops.prod):
    equivalent(_op.numpy, getattr(ndarray, _op.name), result="array")(_with_dtype(_op))
for _ufunc, _op in ((np.add, ops.sum), (np.multiply, ops.prod), (np.maximum, ops.max), (np.minimum, ops.min)):
    equivalent(_ufunc.reduce, result="array")(_reducing(_op))
for _op in (ops.add, ops.subtract, ops.multiply, ops.divide, ops.power, ops.maximum, ops.minimum):
    equivalent(_op.numpy.outer, result="array")(_outer(_op))  # type: ignore[attr-defined]


@equivalent(np.logaddexp.reduce, result="array")
def logsumexp(x: Array, axis: Any = 0, keepdims: bool = False) -> Array:
    top = ops.max(x, axis, True)
    top = np.where(np.isfinite(top), top, 0.0)
    result = ops.log(ops.sum(ops.exp(x - top), axis, True)) + top
    return ops.sum(result, axis, keepdims)


@equivalent(np.nansum, result="array")
def nansum(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    return ops.sum(np.where(np.isnan(x), 0.0, x), axis, keepdims)


@equivalent(np.nanmean, result="array")
def nanmean(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    return nansum(x, axis, keepdims) / ops.sum(ops.indicator(~np.isnan(x), x), axis, keepdims)


@equivalent(np.nanmax, result="array")
def nanmax(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    return ops.max(np.where(np.isnan(x), -np.inf, x), axis, keepdims)


@equivalent(np.nanmin, result="array")
def nanmin(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    return -nanmax(np.negative(x), axis, keepdims)


@equivalent(np.var, ndarray.var, result="array")
def var(x: Array, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    centred = ops.subtract(x, ops.mean(x, axis, True))
    return ops.sum(centred * centred, axis, keepdims) / (ops.count(ops.shape(x), axis) - ddof)


@equivalent(np.std, ndarray.std, result="array")
def std(x: Array, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    return ops.sqrt(var(x, axis, ddof=ddof, keepdims=keepdims))


@equivalent(np.ptp, result="array")
def ptp(x: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return ops.max(x, axis, keepdims) - ops.min(x, axis, keepdims)


@equivalent(np.average)
def average(x: Array, axis: Any = None, weights: Array = None, *, keepdims: bool = False) -> Array:
    if weights is None:
        return ops.mean(x, axis, keepdims)
    if np.shape(weights) != np.shape(x):
        weights = ops.swapaxes(ops.reshape(weights, (1,) * (np.ndim(x) - 1) + (-1,)), -1, axis)
    return ops.sum(ops.multiply(x, weights), axis, keepdims) / ops.sum(weights, axis, keepdims)


@equivalent(np.quantile, result="array")
def quantile(x: Array, q: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    shape = ops.shape(x)
    axes, count = ops.axes_of(shape, axis), ops.count(shape, axis)
    moved = ops.moveaxis(x, axes, np.arange(len(axes)))
    rows = np.sort(ops.reshape(moved, (count, -1)), 0)
    place = ops.ravel(q) * (count - 1)
    below = np.floor(place).astype(int)
    share = ops.cast_like(place - below, rows)[:, None]
    result = rows[below] * (1 - share) + rows[np.minimum(below + 1, count - 1)] * share
    result = np.where(np.isnan(rows[-1]), np.nan, result)
    return ops.reshape(result, np.shape(q) + np.shape(ops.sum(np.zeros(shape, bool), axis, keepdims)))[()]


@equivalent(np.percentile, result="array")
def percentile(x: Array, q: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return quantile(x, ops.divide(q, 100), axis, keepdims=keepdims)


@equivalent(np.median, result="array")
def median(x: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return quantile(x, 0.5, axis, keepdims=keepdims)


@equivalent(np.cov, result="array")
def cov(x: Array, y: Array = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Array:
    rows = np.atleast_2d(x if rowvar else np.transpose(x))
    if y is not None:
        rows = ops.concatenate((rows, np.atleast_2d(y if rowvar else np.transpose(y))))
    centred = rows - ops.mean(rows, 1, True)
    return ops.squeeze(centred @ centred.T / (rows.shape[1] - (int(not bias) if ddof is None else ddof)))


@equivalent(np.corrcoef, result="array")
def corrcoef(x: Array, y: Array = None, rowvar: bool = True) -> Array:
    covariance = cov(x, y, rowvar)
    spread = np.sqrt(np.diag(covariance))
    return covariance / spread[:, None] / spread


@equivalent(np.bincount, result="array")
def bincount(x: Array, weights: Array = None, minlength: int = 0) -> Array:
    return ops.scatter(
        1.0 if weights is None else weights, x, np.shape(np.bincount(x.astype(int), minlength=minlength))
    )


@equivalent(np.linspace, result="vector")
def linspace(start: Array, stop: Array, num: int = 50, endpoint: bool = True) -> Array:
    shares = np.linspace(0.0, 1.0, num, endpoint)
    span = ops.subtract(stop, start)
    return start + (shares * span if np.ndim(span) == 0 else np.multiply.outer(shares, span))


@equivalent(np.logspace, result="array")
def logspace(start: Array, stop: Array, num: int = 50, endpoint: bool = True, base: float = 10.0) -> Array:
    return base ** linspace(start, stop, num, endpoint)


@equivalent(np.diff, result="array")
def diff(x: Array, n: int = 1, axis: int = -1, prepend: Array = None, append: Array = None) -> Array:
    x = ops.swapaxes(x, axis, -1)
    if prepend is not None:
        x = ops.concatenate((_edge(prepend, x, axis), x), -1)
    if append is not None:
        x = ops.concatenate((x, _edge(append, x, axis)), -1)
    if n == 1:
        return ops.swapaxes(x[..., 1:] - x[..., :-1], axis, -1)
    for _ in range(n):
        x = x[..., 1:] - x[..., :-1]
    return ops.swapaxes(x, axis, -1)


def _edge(values: Array, x: Array, axis: int) -> Array:
    return np.zeros_like(x[..., :1]) + values if np.ndim(values) == 0 else ops.swapaxes(values, axis, -1)


def _slope(f: Array, spacing: Array, axis: int) -> Array:
    f = ops.swapaxes(f, axis, -1)
    widths = spacing * np.ones(f.shape[-1] - 1) if np.ndim(spacing) == 0 else np.diff(spacing)
    slopes = (f[..., 1:] - f[..., :-1]) / widths
    inner = (slopes[..., :-1] * widths[1:] + slopes[..., 1:] * widths[:-1]) / (widths[1:] + widths[:-1])
    return ops.swapaxes(ops.concatenate((slopes[..., :1], inner, slopes[..., -1:]), -1), axis, -1)


@equivalent(np.gradient)
def gradient(f: Array, *spacings: Array, axis: Any = None) -> Any:
    steps = [1.0] if len(spacings) == 0 else list(spacings)
    if np.ndim(f) == 1 or (axis is not None and np.ndim(axis) == 0):
        return _slope(f, steps[0], 0 if axis is None else axis)
    return [_slope(f, steps[i % len(steps)], each) for i, each in enumerate(ops.axes_of(ops.shape(f), axis))]


@equivalent(np.trapezoid, result="array")
def trapezoid(y: Array, x: Array = None, dx: Array = 1.0, axis: int = -1) -> Array:
    y = ops.moveaxis(y, axis, -1)
    if x is not None:
        dx = np.diff(x if np.ndim(x) == 1 else ops.moveaxis(x, axis, -1))
    return ops.sum(0.5 * dx * (y[..., 1:] + y[..., :-1]), -1)


@equivalent(np.interp, result="array")
def interp(x: Array, xp: Array, fp: Array, left: Array = None, right: Array = None) -> Array:
    xp, fp = np.asarray(xp), np.asarray(fp)
    i = np.clip(np.searchsorted(xp, x, "right") - 1, 0, len(xp) - 2)
    inside = fp[i] + (x - xp[i]) * (fp[i + 1] - fp[i]) / (xp[i + 1] - xp[i])
    inside = np.where(x < xp[0], fp[0] if left is None else left, inside)
    return np.where(x > xp[-1], fp[-1] if right is None else right, inside)


@equivalent(np.convolve, result="array")
def convolve(a: Array, v: Array, mode: str = "full") -> Array:
    if len(v) > len(a):
        a, v = v, a
    n, m = len(a), len(v)
    numbers = np.arange(1, n + m)[:, None] - np.arange(m)
    full = ops.gather(a, numbers * ((numbers > 0) & (numbers <= n))) @ np.asarray(v)
    if mode == "full":
        return full
    return full[m - 1 : n] if mode == "valid" else full[(m - 1) // 2 : (m - 1) // 2 + n]


@equivalent(np.correlate, result="array")
def correlate(a: Array, v: Array, mode: str = "valid") -> Array:
    return convolve(v, a[::-1], mode)[::-1] if len(v) > len(a) else convolve(a, v[::-1], mode)


@equivalent(np.polyval, result="array")
def polyval(p: Any, x: Array) -> Array:
    result = np.zeros(np.shape(x))
    for coefficient in p:
        result = result * x + coefficient
    return result


@equivalent(np.vander, result="array")
def vander(x: Array, N: Any = None, increasing: bool = False) -> Array:
    powers = np.arange(len(x) if N is None else N)
    return np.asarray(x)[:, None] ** (powers if increasing else powers[::-1])


@equivalent(np.arange)
def arange(*bounds: Any) -> Array:
    if len(bounds) == 1:
        unsupported("np.arange up to a value that has a derivative")
    step = bounds[2] if len(bounds) == 3 else 1.0
    return bounds[0] + step * np.arange(max(0, math.ceil((bounds[1] - bounds[0]) / step)))
