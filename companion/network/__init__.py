"""The description of a network, its activation, and its real weights."""

from companion.network._activations import ACTIVATION_NAMES, activation, checked_activation, profile_of, sigma_of
from companion.network._layer import Layer, affine_of, signal, step
from companion.network._mlp import (
    MLP,
    common_layer,
    has_skip,
    layers_of,
    require_mlp,
    require_no_norm,
    require_no_skip,
    sizes_of,
)
from companion.network._weights import forward, require_shapes

__all__ = ["ACTIVATION_NAMES", "MLP", "activation"]
