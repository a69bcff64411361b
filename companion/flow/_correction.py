"""G1, the kernel's correction at order 1/n, for many inputs (PDLT §4.5).

Ĝ_ab at the next layer is a function of Ĝ_aa, Ĝ_ab and Ĝ_bb alone. So its mean needs only the covariances of those
three, which are three matrices where the whole vertex has four indices.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from companion import _arguments
from companion._arrays import constant, first_copies, matmul, namespace
from companion._compiling import Static
from companion._diagnostics import require_memory, warn_of_error, warn_of_overflow
from companion._precision import is_traced, to_device
from companion._types import Inputs
from companion.flow._depth import capped, report_range, through_depth
from companion.flow._norm import correlations
from companion.gaussian import Gram, Profile, pairs, single
from companion.network import MLP, Layer, layers_of, profile_of, require_no_skip

_ACCURACY = 1e-4


class State(NamedTuple):
    """Matrices over the inputs a and b."""

    K: Any
    G1: Any
    V_aa_bb: Any
    V_aa_ab: Any
    V_ab_ab: Any


def next_layer(sigma: Profile, layer: Layer, state: State, copies: Any) -> tuple[State, Any]:
    """The next layer's state, and its error."""
    state, xp, errors = State(state.K, *(layer.t * part for part in state[1:])), namespace(state), []
    K, G1, V_aa_bb, V_aa_ab, V_ab_ab = _seen(state) if layer.norm else state

    def mean(formula: str, equal_too: bool = True) -> Any:
        found = pairs(sigma, Gram.of(K, copies), formula, equal_too)
        errors.append(found.error)
        return layer.C_W * found.matrix()

    # Price's theorem: dK_ab(ℓ+1) = χ dK_ab + β dK_aa + βᵀ dK_bb, and dK_aa(ℓ+1) = χ∥ dK_aa.
    branch, chi, beta = mean("σ_a σ_b"), mean("σ′_a σ′_b"), mean("σ″_a σ_b") / 2
    branch_a, parallel, G1_aa, V_aa_aa = (xp.diag(part)[:, None] for part in (branch, chi + 2 * beta, G1, V_aa_bb))

    # Half the map's second derivative, times V. At a kink its terms diverge for equal inputs, but not their sum.
    half = mean("σ″_a σ″_b", False) * (V_ab_ab / 4 + V_aa_bb / 8)
    half += mean("σ‴_a σ′_b", False) * V_aa_ab / 2 + mean("∂_a⁴ σ_a σ_b", False) * V_aa_aa / 8
    (own,) = single(sigma, xp.diag(K), "∂⁴ σ²")
    own_half, (merged, lost) = layer.C_W * own.value[:, None] * V_aa_aa / 16, _merged(sigma, K, V_aa_bb, copies)
    bend = xp.where(merged, xp.sign(K) * (own_half + own_half.T), half + half.T)

    # The covariance of dK_ab(ℓ+1) with the old K_aa, and with the old K_ab.
    with_aa = chi * V_aa_ab + beta * V_aa_aa + beta.T * V_aa_bb
    with_ab = chi * V_ab_ab + beta * V_aa_ab + beta.T * V_aa_ab.T
    squares = layer.C_W * mean("σ_a² σ_b²")
    # Centring takes out the part of C_W σ_a σ_b that is linear in z, which is s z_a + sᵀ z_b.
    s = mean("σ′_a σ_b") if layer.norm == "layer" else xp.zeros_like(K)
    s_a, centred = 2 * xp.diag(s)[:, None], s**2 + s.T**2 + 2 * K * s * s.T
    found = State(
        K=layer.C_b + branch,
        G1=chi * G1 + beta * G1_aa + beta.T * G1_aa.T + bend,
        V_aa_bb=squares - branch_a * branch_a.T - s_a * s_a.T * K + parallel * parallel.T * V_aa_bb,
        V_aa_ab=layer.C_W * mean("σ_a³ σ_b") - branch_a * branch - s_a * (s + K * s.T) + parallel * with_aa,
        V_ab_ab=squares - branch**2 - centred + chi * with_ab + beta * with_aa + beta.T * with_aa.T,
    )
    return found, xp.stack([*errors, lost]).max()


def _seen(state: State) -> State:
    """The state that σ sees after a normalisation: `seen_vertex`, for these entries, and the mean correlation."""
    (C, factor), xp = correlations(state.K), namespace(state)
    G1, aa_bb, aa_ab, ab_ab = (part * factor for part in state[1:])
    aa_bb, aa_ab, ab_ab = aa_bb * factor, aa_ab * xp.diag(factor)[:, None], ab_ab * factor
    G1_aa, aa_aa = xp.diag(G1)[:, None], xp.diag(aa_bb)[:, None]
    mixed, own = aa_ab + aa_ab.T, aa_aa + aa_aa.T
    # The sample correlation of n Gaussian pairs has the bias −C(1 − C²)/2n and the variance (1 − C²)²/n.
    shift = G1 - C * (G1_aa + G1_aa.T) / 2 - mixed / 2 + C * (3 * own + 2 * aa_bb) / 8 - C * (1 - C**2) / 2
    spread = ab_ab - C * mixed + C**2 * (own + 2 * aa_bb) / 4 + (1 - C**2) ** 2
    return State(C, shift, -2 * C**2, -2 * C, (factor > 0) * (spread - 1 - C**2))


def _merged(sigma: Profile, K: Float[Any, "m m"], V_aa_bb: Float[Any, "m m"], copies: Any) -> tuple[Any, Any]:
    """The pairs that are better taken for one input, and the error that the terms' cancellation leaves in the rest."""
    xp, eps, equal = namespace(K), float(np.finfo(K.dtype).eps), copies[:, None] == copies
    if not sigma.shape.kinks:
        return equal, xp.zeros((), K.dtype)
    K = constant(K)
    size = xp.sqrt(xp.maximum(xp.diag(K), np.finfo(K.dtype).tiny))[:, None]
    gap = xp.maximum(1 - abs(K / size / size.T), eps)
    alike = (abs(size - size.T) < eps**0.25 * 8 * size) | (sigma.shape.slopes is not None)
    merged = equal | (gap < 8 * eps**0.5) & alike
    return merged, xp.where(merged | (V_aa_bb == 0), 0, sigma.kernel_error / 4 / xp.sqrt(gap)).max()


def kernel_correction(net: MLP, X: Inputs) -> Float[Array, "inputs inputs"]:
    """G1 at the last layer, in E[z_a z_b] = K_ab + G1_ab/n: the next-to-leading-order (NLO) metric.

    Here n is the width of the layer before. With Φ the map from one layer's kernel to the next, V the `vertex`
    and t = n_ℓ/n_{ℓ−1},

        G1(ℓ+1) = t (Φ′ G1 + ½ Φ″ V)

    Time and memory grow as the square of the number of inputs. It warns if it may be off by 1e-4 of the kernel. It
    covers a `norm`, and is not derived for skips.

    >>> G1 = kernel_correction(MLP(depth=4, width=100, activation="relu", C_W=2.0), np.eye(2))
    >>> print(f"{abs(G1[0, 0]):.3f} {G1[0, 1]:.3f}")  # ReLU has none on the diagonal
    0.000 -0.662
    """
    beside, (X, dtype) = X, _arguments.inputs(X)
    layers, m = layers_of(net, X.shape[1], dtype, host=True), len(X)
    require_memory(f"G1 for X's {m:,} inputs", 40 * 8 * m**2, "Pass a subset: each entry needs only its two inputs.")
    no_skip = require_no_skip(net, "G1 of several inputs")
    xp, precision = namespace(layers, X), dtype if is_traced(layers, X) else np.dtype(np.float64)
    sigma = profile_of(net.activation, precision)
    sigma.require_continuous("G1")

    layers, X = jax.tree.map(lambda part: xp.asarray(part, precision), (layers, X))
    K = layers.C_b[0] + layers.C_W[0] * matmul(X, X.T) / X.shape[1]
    first = State(K, *[xp.zeros_like(K)] * 4), xp.zeros((), precision)
    (last, error), variances = through_depth(_step, _keep, (sigma, Static([dtype]), first_copies(X)), first, layers)
    G1 = to_device(xp.where(xp.isinf(last.K).any() | xp.isnan(last.G1), np.inf, last.G1), dtype, beside)
    report_range(variances, dtype)
    warn_of_error("G1", error, _ACCURACY, "its integrals are unresolved. Drop inputs that nearly repeat, or lower K.")
    warn_of_overflow("G1", G1, "Lower C_W or depth.")
    return _arguments.nan_unless(no_skip, G1)


def _step(given: tuple[Profile, Static, Any], state: tuple[State, Any], layer: Layer) -> tuple[State, Any]:
    (sigma, (dtype,), copies), (now, error), xp = given, state, namespace(state)
    lost = xp.isinf(now.K).any()
    now = now._replace(K=xp.where(lost, np.eye(len(now.K), dtype=now.K.dtype), now.K))
    found, missed = next_layer(sigma, layer, now, copies)
    return found._replace(K=capped(found.K, lost, dtype)), xp.maximum(error, missed)


def _keep(_: Any, state: tuple[State, Any], __: Any) -> Any:
    return state[0].K.diagonal()
