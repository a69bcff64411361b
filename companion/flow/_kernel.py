"""The kernel K and the tangent kernel Θ of many inputs, at infinite width (PDLT §5.1 and ch. 9)."""

from jaxtyping import Array, Float

from companion._types import Inputs, Numbers, OtherInputs
from companion.flow._inputs import Recursion, follow
from companion.flow._norm import seen_kernel
from companion.gaussian import Gram, Profile, pairs
from companion.network import MLP, Layer


def first_layer(layer: Layer, overlap: Gram) -> tuple[Gram, Gram]:
    """K and Θ from x_a·x_b / n₀."""
    return layer.C_b + layer.C_W * overlap, layer.lambda_b + layer.lambda_W * overlap


def next_layer(sigma: Profile, layer: Layer, K: Gram, Theta: Gram | None) -> tuple[Gram, Gram | None]:
    """The next layer's K and Θ. `pairs` gives ⟨·⟩_K for every pair of inputs a and b."""
    seen, rescaling = seen_kernel(layer, K)
    sigma_sigma = pairs(sigma, seen, "σ_a σ_b")
    if Theta is not None:
        chi = layer.C_W * rescaling * pairs(sigma, seen, "σ′_a σ′_b") + layer.gamma**2
        Theta = layer.lambda_b + layer.lambda_W * sigma_sigma + chi * Theta
    return layer.C_b + layer.C_W * sigma_sigma + layer.gamma**2 * K, Theta


def kernel(net: MLP, X: Inputs, X2: OtherInputs | None = None, *, layers: bool = False) -> Float[Array, "..."]:
    """The kernel K_ab = E[z_a z_b] of the last layer at infinite width.

        K(1) = C_b + C_W x_a·x_b / n₀
        K(ℓ+1) = C_b + C_W ⟨σ(z_a) σ(z_b)⟩_K + γ² K

    With a `norm` the average is taken at unit variances, so the branch sees only the inputs' correlation.

    Two-slope activations, erf, GELU and sin have closed forms. Others take a Hermite series, or a slower
    quadrature for the pairs that it cannot reach. An input whose variance overflows gets infinity.

    Args:
        net: The network. Its width plays no part.
        X: Inputs, of shape (inputs, features).
        X2: Other inputs, such as a test set, to put in the columns in place of X.
        layers: Return every layer, as (depth, inputs, inputs).

    >>> net = MLP(depth=2, width=1, activation="relu", C_W=2.0)
    >>> print(f"{kernel(net, [[1.0, 0.0], [0.0, 1.0]])[0, 1]:.4f}")  # 1/π
    0.3183
    """
    return follow(Recursion(first_layer, next_layer, tangent=False, every=bool(layers)), net, X, X2)


def ntk(
    net: MLP,
    X: Inputs,
    X2: OtherInputs | None = None,
    lambda_b: Numbers = 1.0,
    lambda_W: Numbers = 1.0,
    *,
    layers: bool = False,
) -> Float[Array, "..."]:
    """The neural tangent kernel Θ_ab of the last layer at infinite width.

        Θ(1) = λ_b + λ_W x_a·x_b / n₀
        Θ(ℓ+1) = λ_b + λ_W ⟨σ_a σ_b⟩_K + (γ² + C_W ⟨σ′_a σ′_b⟩_K) Θ

    With a `norm` the averages are taken at unit variances, and the second is divided by √(K_aa K_bb).

    Θ_ab is how far an output moves at input a when gradient descent pushes on it at input b. The methods and
    the accuracy are those of `kernel`. A zero input with C_b = 0 sits exactly on a kink such as ReLU's, where σ′ has
    no value. It is given either slope with probability ½, independently of the other inputs.

    Args:
        net: The network. Its width plays no part.
        X: Inputs, of shape (inputs, features).
        X2: Other inputs, such as a test set, to put in the columns in place of X.
        lambda_b: λ_b, the learning rate of a bias, or a list with one for each layer.
        lambda_W: λ_W, the learning rate of a weight times its fan-in, or a list likewise.
        layers: Return every layer, as (depth, inputs, inputs).

    >>> net = MLP(depth=10, width=1, activation="relu", C_W=2.0)
    >>> print(f"{ntk(net, [[1.0]], lambda_b=0.0)[0, 0]:.3f}")  # each layer adds 1
    10.000
    """
    return follow(Recursion(first_layer, next_layer, tangent=True, every=bool(layers)), net, X, X2, lambda_b, lambda_W)
