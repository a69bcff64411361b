"""The exact posterior of a finite network, by importance sampling.

Given the last hidden layer the outputs are a Gaussian process, whose posterior and evidence have closed forms. So only
the hidden layers are sampled, from the prior, and each network is weighted by its evidence.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from companion import _arguments, ensemble
from companion._arrays import matmul, namespace
from companion._compiling import compiled
from companion._diagnostics import require_memory, warn
from companion._estimate import Estimate
from companion._precision import is_traced
from companion._program import Program
from companion._types import Inputs, Integer, Numbers, OtherInputs, Scalar
from companion.bayes._data import checked
from companion.bayes._process import Moments, Prior, carefully, report
from companion.network import MLP, Layer, has_skip, layers_of, sigma_of, signal

# With fewer effective networks than this, the error bars cover less often than they claim.
_FEWEST_EFFECTIVE_NETWORKS = 200


class SampledPosterior(NamedTuple):
    """What `sampled_posterior` returns. Each but the last is an `Estimate`.

    Attributes:
        mean: The posterior mean of the output, with a row like those of `y` for each test input.
        variance: Its posterior variance, of the same shape.
        log_evidence: log p(y), the density of the targets under the prior.
        hidden_kernel: The posterior mean of Ĝ = C_b + C_W σσᵀ/n on the training inputs, where σ is the last hidden
            layer. Its departure from the prior's is what the network has learned inside.
        effective_networks: (Σw)²/Σw² for the weights w: the number of equally weighted networks that would do as well.

    >>> found = sampled_posterior(jax.random.key(0), MLP(3, 32), np.eye(2), [1.0, 0.0], [[1.0, 1.0]], 0.1)
    >>> found.mean.mean.shape, found.hidden_kernel.stderr.shape, bool(5000 < found.effective_networks < 10_000)
    ((1,), (2, 2), True)
    """

    mean: Estimate
    variance: Estimate
    log_evidence: Estimate
    hidden_kernel: Estimate
    effective_networks: Array


def sampled_posterior(
    key: Array | np.ndarray,
    net: MLP,
    X: Inputs,
    y: Numbers,
    X_test: OtherInputs,
    noise: Scalar,
    networks: Integer = 10_000,
    *,
    progress: bool = True,
) -> SampledPosterior:
    """What `posterior` gives, for the network's own width, with no approximation but that of sampling.

    The hidden layers are drawn without weights, and each draw counts in proportion to the evidence L(Ĝ):

        evidence = E[L(Ĝ)],    posterior mean = E[L(Ĝ) mean(Ĝ)] / E[L(Ĝ)]

    The weights grow unequal as the examples and the outputs grow in number against the width, and as the targets grow
    unlikely. It warns when fewer than 200 networks effectively count, since the error bars then fail.

    Args:
        key: A JAX random key.
        net: The prior. Skips and unequal widths are covered.
        X: The training inputs, of shape (examples, features).
        y: Their real targets, of shape (examples,) or (examples, outputs).
        X_test: The inputs at which to predict.
        noise: The variance of the noise on a target.
        networks: The number of draws from the prior.
        progress: Show a bar once the call has lasted two seconds.

    >>> net = MLP(depth=3, width=1000, activation="relu", C_W=2.0)
    >>> found = sampled_posterior(jax.random.key(0), net, [[1.0]], [3.0], [[2.0]], noise=1.0, networks=1000)
    >>> print(f"{found.mean.mean[0]:.1f}")
    4.0
    """
    data, networks = checked(net, X, y, X_test, noise), _arguments.whole_number("networks", networks, minimum=2)
    (N, outputs), tests = data.y.shape, len(data.X_test)
    if has_skip(net) and net.depth > 1 and outputs > net.widths[-1]:
        raise ValueError(
            f"y has {outputs} outputs, but with skips each needs a neuron, and the width is {net.widths[-1]}. "
            "Raise the width."
        )
    require_memory(
        f"The posteriors of {networks:,} networks",
        3 * networks * (N**2 + tests * (outputs + 1)) * data.precision.itemsize,
        "Lower networks, or pass fewer inputs.",
    )
    inputs, parts, size = namespace(data.X, data.X_test).concatenate([data.X, data.X_test]), [], 0
    with data.working():
        sigma = sigma_of(net.activation, data.precision) if net.depth > 1 else None
        layer = layers_of(net, inputs.shape[1], data.precision).at(-1)
        given = sigma, layer, data.cast(data.y), data.cast(data.noise), data.copies
    # With one layer nothing is hidden, and one process is the whole prior.
    hidden = ensemble.last_hidden(key, net, inputs, data.dtype, networks, progress) if sigma else [inputs[None]]
    for z in hidden:
        if not is_traced(z) and np.isinf(z).any():
            raise ValueError("net's layers overflow, so there is no posterior to find. Lower C_W or depth.")
        # The last batch is padded, so that it compiles nothing.
        size = size or len(z)
        with data.working():
            part = _each_process(data.cast(z[np.arange(size) % len(z)]), *given)
            parts.append(part if is_traced(part) else jax.tree.map(np.asarray, part))
    each, G, doubt = jax.tree.map(lambda part: part[:networks], ensemble.joined(iter(parts)))

    xp = namespace(each)
    with np.errstate(under="ignore"):
        weights = xp.exp(each.log_evidence - each.log_evidence.max())
    scale, weights = weights.mean(), weights / weights.sum()
    mean = _weighted(weights, each.mean)
    found = SampledPosterior(
        mean=mean,
        # The mean variance, plus the variance of the means.
        variance=_weighted(weights, each.variance + (each.mean - mean.mean) ** 2),
        log_evidence=Estimate(each.log_evidence.max() + xp.log(scale), xp.linalg.norm(weights - 1 / len(weights))),
        hidden_kernel=_weighted(weights, G),
        effective_networks=networks / len(weights) / (weights**2).sum(),
    )
    report(matmul(weights, doubt))
    _warn_if_degenerate(found.effective_networks, networks)
    mean, variance = jax.tree.map(lambda part: part.reshape(data.shape), found[:2])
    return jax.tree.map(data.result, found._replace(mean=mean, variance=variance))


@compiled
def _each_process(
    z: Float[Array, "networks inputs width"], sigma: Program | None, layer: Layer, y: Array, noise: Array, copies: Any
) -> tuple[Moments, Array, Array]:
    N, outputs = y.shape

    def one(z: Float[Array, "inputs width"]) -> tuple[Prior, Array]:
        s, share = signal(sigma, layer, z), layer.C_W / layer.fan_in
        G = layer.C_b + share * matmul(s[:N], s.T)
        # A skip gives the process a mean.
        centre = layer.gamma * z[:, :outputs] if z.shape[1] >= outputs else jnp.zeros((len(z), outputs), z.dtype)
        return Prior(G[:, :N], G[:, N:], layer.C_b + share * (s[N:] ** 2).sum(axis=1)), centre

    prior, centre = jax.vmap(one)(z)
    found, doubt = carefully(prior, y - centre[:, :N], noise, copies, 0)
    return found._replace(mean=found.mean + centre[:, N:]), prior.train, doubt


def _weighted(weights: Float[Any, " networks"], values: Float[Any, "networks ..."]) -> Estimate:
    """A weighted mean, with the error of a ratio of two means to first order."""
    flat = values.reshape(len(values), -1)
    mean = matmul(weights, flat)
    stderr = matmul(weights**2, (flat - mean) ** 2) ** 0.5
    return Estimate(mean.reshape(values.shape[1:]), stderr.reshape(values.shape[1:]))


def _warn_if_degenerate(effective: Any, networks: int) -> None:
    # A small run of networks that count alike is only as uncertain as Student's t says.
    if not is_traced(effective) and not effective >= min(_FEWEST_EFFECTIVE_NETWORKS, 0.9 * networks):
        warn(
            f"The weights have degenerated: the posterior rests on about {effective:.0f} of {networks:,} networks, so "
            "it may be far outside its error bars. Raise networks, noise or the width, or use fewer examples."
        )
