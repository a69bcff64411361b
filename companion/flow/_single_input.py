"""One input at finite width: the kernel, its fluctuation V, and its correction G1 (PDLT §5.4 and appendix B).

With f = C_W σ², a layer's shared variance departs from K by κ, and κ ↦ χ∥ κ + η, where η is the layer's
mean of f − ⟨f⟩. S = n Var κ. Without skips V is S, and the η of different layers are independent. A skip
carries each neuron's own value forward and correlates them: in the Hermite coefficients c_p of f,
Cov(f(k), f(ℓ)) = Σ_p c_p(k) c_p(ℓ) ρ^p with ρ = γ^(ℓ−k) √(K(k)/K(ℓ)). The sum over the earlier layers k is
kept as one running vector over p, the memory, so the cost is linear in depth.

A normalisation hides κ from the branch, and takes the order p = 2 out of f. Centring takes out p = 1 too.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from companion import _arguments
from companion._arrays import namespace
from companion._compiling import Static
from companion._diagnostics import warn_of_overflow
from companion._precision import is_traced, to_device
from companion._types import Input
from companion.flow._depth import capped, report_range, through_depth
from companion.flow._norm import seen_variance
from companion.flow._step import next_variance
from companion.gaussian import TERMS, Profile, hermite_coefficients, single
from companion.network import MLP, Layer, has_skip, layers_of, profile_of

# A variance of f below this, in units of K², is judged by its absolute error.
_NEGLIGIBLE = 1e-3


class SingleInput(NamedTuple):
    """What `single_input` predicts. Each array has an entry for each layer, and n is the width of the layer before.

    Attributes:
        K: The kernel, a neuron's variance at infinite width.
        V: The four-point vertex, in Cov(z_i², z_j²) = V/n for i ≠ j.
        G1: The next-to-leading-order (NLO) metric, in E[z_i²] = K + G1/n.

    >>> found = single_input(MLP(depth=4, width=100, activation="relu", C_W=2.0), [1.0])
    >>> print(f"{found.K[-1]:.1f} {found.V[-1]:.1f}")
    2.0 60.0
    """

    K: Float[Array, " depth"]
    V: Float[Array, " depth"]
    G1: Float[Array, " depth"]


class State(NamedTuple):
    """V and S are in units of K², and G1 in units of K, in which they neither overflow nor underflow."""

    K: Any
    V: Any
    G1: Any
    error: Any
    S: Any = None
    # None without skips.
    memory: Any = None


def next_layer(sigma: Profile, layer: Layer, state: State, K: Any, orders: Any) -> State:
    """`K` is the next layer's. The equations keep their form with z in units of each layer's own √K."""
    xp, C_W, t = namespace(K), layer.C_W, layer.t
    units = xp.where(state.K > 0, state.K, 1), K
    square, fourth, bend, fourth_derivative = single(sigma, state.K, "σ²", "σ⁴", "∂² σ²", "∂⁴ σ²", units=units)
    variance = C_W**2 * (fourth.value - square.value**2)  # of f
    branch, skip = C_W * bend.value / 2, layer.gamma**2 * state.K / K
    chi = branch + skip
    past = _Past() if state.memory is None else _past(sigma, layer, state, K, orders, chi, branch, variance)
    return State(
        K=K,
        V=t * chi**2 * state.V + variance + 4 * skip * branch + 2 * chi * (past.covariance - past.second_order),
        S=t * chi**2 * state.S + variance + 2 * chi * past.covariance,
        G1=t * (chi * state.G1 + C_W * fourth_derivative.value * state.S / 8) + past.feedback,
        memory=past.memory,
        error=(C_W**2 * fourth.error + past.error) / xp.maximum(variance, _NEGLIGIBLE),
    )


def next_normalised_layer(sigma: Profile, layer: Layer, state: State, K: Any, orders: Any) -> State:
    """As `next_layer`, for a branch that starts with a normalisation."""
    xp, p, seen = namespace(K), np.arange(TERMS, dtype=K.dtype), seen_variance(layer, state.K)[0]
    square, fourth = single(sigma, seen, "σ²", "σ⁴")
    every = seen * (p > 0) * layer.C_W / K * hermite_coefficients(sigma, seen, "σ²")
    c = every * (p != 2) * ((p != 1) | (layer.norm == "rms"))
    variance = seen * (layer.C_W / K) ** 2 * (fourth.value - square.value**2) - (every**2 - c**2).sum()
    chi, memory = layer.gamma**2 * state.K / K, 0 if state.memory is None else orders * state.memory
    V, powers = chi**2 * state.V + variance + 2 * chi * (memory * c).sum(), _powers_of_rho(layer, state.K, K)
    error = (layer.C_W / K) ** 2 * fourth.error + abs((variance - (c**2).sum()) * powers[-1])
    return State(
        K=K,
        V=V,
        S=V,
        # Normalised neurons have the fourth cumulant −6/n, and a layer that grew dilutes the past that made it grow.
        G1=chi * state.G1 - math.sqrt(24) * c[4] / 4 - (p * memory * c).sum() / 2,
        memory=None if state.memory is None else powers * (chi * memory + c),
        error=error / xp.maximum(variance, _NEGLIGIBLE),
    )


def _powers_of_rho(layer: Layer, K: Any, following: Any) -> Any:
    """ρ^p for each Hermite order, where ρ is a neuron's correlation with itself one layer on."""
    xp = namespace(following)
    rho = layer.gamma * xp.sqrt(xp.where(K > 0, K / following, 1e-30))
    return xp.cumprod(xp.where(np.arange(TERMS) > 0, rho, 1))


class _Past(NamedTuple):
    """What a skip brings from the earlier layers."""

    # Cov(f, their f), and the part of it in the second Hermite order.
    covariance: Any = 0
    second_order: Any = 0
    # A neuron's effect on its own noise.
    feedback: Any = 0
    memory: Any = None
    error: Any = 0


def _past(
    sigma: Profile, layer: Layer, state: State, K: Any, orders: Any, chi: Any, branch: Any, variance: Any
) -> _Past:
    """`orders` is 1 for each Hermite order that counts."""
    xp, p, memory = namespace(K), np.arange(TERMS, dtype=K.dtype), orders * state.memory
    c = (p > 0) * layer.C_W / K * hermite_coefficients(sigma, state.K, "σ²")
    powers = _powers_of_rho(layer, state.K, K)
    return _Past(
        covariance=(memory * c).sum(),
        second_order=memory[2] * c[2],
        feedback=(memory[:-2] * c[2:] * np.sqrt((p[:-2] + 1) * (p[:-2] + 2))).sum() / 2,
        memory=powers * (chi * memory + c),
        # The coefficients must account for the whole variance, but for terms that ρ^p silences.
        error=abs((variance - (c**2).sum()) * powers[-1]) + abs(c[2] / math.sqrt(2) - branch) * xp.sqrt(abs(variance)),
    )


def single_input(net: MLP, x: Input, *, cross_layer: bool = True) -> SingleInput:
    """`.K`, `.V` and `.G1` at each layer, where E[z_i²] = K + G1/n and Cov(z_i², z_j²) = V/n for i ≠ j.

    Here n is the width of the layer before, and both hold to first order in 1/n, so they need V/(nK²) ≪ 1.
    Without skips, with f = C_W σ² and t = n_ℓ/n_{ℓ−1},

        V(ℓ+1) = Var f + t χ∥² V
        G1(ℓ+1) = t (χ∥ G1 + ⟨f⁗⟩ V/8)

    A `norm` hides the earlier fluctuations from the branch, so that V/K² stops growing with depth.

    Args:
        net: The network.
        x: One input.
        cross_layer: With skips, keep the correlations of a neuron with itself in earlier layers, as real
            networks do. False gives the single-step recursion, which keeps only their second Hermite order.

    >>> K, V, G1 = single_input(MLP(depth=4, width=100, activation="relu", C_W=2.0), [1.0])
    >>> [f"{ratio:.2f}" for ratio in V / K**2]
    ['0.00', '5.00', '10.00', '15.00']
    """
    beside, (x, dtype) = x, _arguments.one_input(x)
    layers = layers_of(net, len(x), dtype, host=True)
    traced, xp = is_traced(layers, x), namespace(layers, x)
    sigma = profile_of(net.activation, dtype if traced else np.float64)
    first = (layers.C_b[0] + layers.C_W[0] * (x**2).mean()).astype(dtype if traced else float)
    K, V, G1, error, *_ = relative_flow(sigma, layers, first, has_skip(net), bool(cross_layer), dtype)
    report_range(K[:, None], dtype)
    sigma.report("V", error, dtype)
    lost = xp.isinf(K)
    unit = xp.where(lost, 1, K)
    with np.errstate(over="ignore"):
        found = SingleInput(
            *(to_device(xp.where(lost, np.inf, part), dtype, beside) for part in (K, V * unit * unit, G1 * unit))
        )
    if not traced and not lost.any():
        warn_of_overflow("V", found.V, "Lower C_W or depth.")
    return found


def relative_flow(
    sigma: Profile, layers: Layer, K: Any, skip: bool, cross_layer: bool, dtype: Any = np.float64
) -> State:
    """The state at each layer, from the variance K at the first. `dtype` is the precision whose range K may fill."""
    xp = namespace(layers, K)
    K = xp.asarray(K)
    zero, p = xp.zeros_like(K), np.arange(TERMS)
    first = State(K, zero, zero, zero, zero, xp.zeros(TERMS, K.dtype) if skip else None)
    given = sigma, Static([dtype]), (p > 0 if cross_layer else p == 2).astype(K.dtype)
    return through_depth(_step, _keep, given, first, jax.tree.map(lambda part: part.astype(K.dtype), layers))[1]


def _step(given: tuple[Profile, Static, Any], state: State, layer: Layer) -> State:
    (sigma, (dtype,), orders), xp, limits = given, namespace(state), np.finfo(state.K.dtype)
    lost = xp.isinf(state.K)
    K, error = next_variance(sigma, layer, xp.where(lost, 1, state.K))
    K = capped(K, lost, dtype)
    # A variance of 0 or infinity is no unit. Then nothing is left to fluctuate.
    alive = xp.isfinite(K) & (K > limits.tiny / limits.eps)
    advance = next_normalised_layer if layer.norm else next_layer
    found = advance(sigma, layer, state._replace(K=xp.where(alive, state.K, 1)), xp.where(alive, K, 1), orders)
    return jax.tree.map(lambda part: xp.where(alive, part, 0), found._replace(error=found.error + error))._replace(K=K)


def _keep(_: Any, state: State, __: Any) -> State:
    return State(*state[:4])
