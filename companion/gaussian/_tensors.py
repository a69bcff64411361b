"""Averages at one kernel as whole tensors, with an index for each input, for recursions that have many indices."""

from typing import Any

import numpy as np
from jaxtyping import Float

from companion._arrays import einsum, namespace
from companion.gaussian._formulas import Factor, merge, parse
from companion.gaussian._four_point import covariances
from companion.gaussian._gram import Gram
from companion.gaussian._pairs import pair_means
from companion.gaussian._profile import Profile
from companion.gaussian._single import averages


class Tensors:
    """Each average is taken once. `copies` gives, for each input, the first one equal to it."""

    def __init__(self, sigma: Profile, K: Float[Any, "m m"], copies: Any, accuracy: float) -> None:
        self._sigma, self._K, self._copies, self._accuracy = sigma, K, copies, accuracy
        self._known: dict[Any, Any] = {}
        self._errors = [namespace(K).zeros((), K.dtype)]

    @property
    def error(self) -> Any:
        """The largest relative error so far."""
        return namespace(self._K).stack(self._errors).max()

    def pair(self, formula: str, derivatives: int = 0) -> Any:
        """⟨∂_e ∂_f … formula⟩ as [a, b, e, f, …], for a formula in a and b. It is 0 unless each of e, f … is a or b."""
        (f, g), xp, m = parse(formula, "ab"), namespace(self._K), len(self._K)
        parts = [self._pair(f, g, derivatives - on_b, on_b) for on_b in range(derivatives + 1)]
        found = xp.stack([parts[choice.bit_count()] for choice in range(2**derivatives)])[..., None]
        on_a_or_b = np.eye(m, dtype=self._K.dtype)[np.indices((m, m))]
        for done in range(derivatives):
            found = einsum("srabx,sabe->rabxe", found.reshape(2, -1, m, m, m**done), on_a_or_b)
        return found.reshape((m,) * (2 + derivatives))

    def four(self, formula: str) -> Float[Any, "m m m m"]:
        """⟨formula⟩ as [a, b, c, d]."""
        factors = parse(formula, "abcd")
        order = sorted(range(4), key=factors.__getitem__)
        a, b, c, d = (factors[k] for k in order)
        whole = self._covariance((a, b, c, d)) + self._pair(a, b)[:, :, None, None] * self._pair(c, d)
        return whole.transpose(*np.argsort(order).tolist())

    def covariance(self, formula: str) -> Float[Any, "m m m m"]:
        """That of the factors in a and b with those in c and d, as [a, b, c, d]."""
        return self._covariance(parse(formula, "abcd"))

    def _covariance(self, factors: tuple[Factor, ...]) -> Any:
        if factors not in self._known:
            self._known[factors], error = covariances(self._sigma, self._K, factors, self._accuracy)
            self._errors.append(error)
        return self._known[factors]

    def _pair(self, f: Factor, g: Factor, on_a: int = 0, on_b: int = 0) -> Any:
        """For equal inputs the terms of the product rule may diverge, so all derivatives are put on a."""
        xp, product = namespace(self._K), (f.derivative(on_a), g.derivative(on_b))
        if product[::-1] in self._known:
            apart = self._known[product[::-1]].T
        elif (apart := self._known.get(product)) is None:
            found = pair_means(self._sigma, Gram.of(self._K, self._copies), product, equal_too=False)
            apart = self._known[product] = found.matrix()
            self._errors.append(found.error)
        if on_b:
            return apart
        together = sum(weight * self._single(factor.derivative(on_a)) for factor, weight in merge(f, g).items())
        return xp.where(self._copies[:, None] == self._copies, together, apart)

    def _single(self, factor: Factor) -> Any:
        if factor not in self._known:
            (found,) = averages(self._sigma, (((factor, 1),),), self._K.diagonal())
            self._known[factor] = found.value
            self._errors.append(found.relative_error.max())
        return self._known[factor]
