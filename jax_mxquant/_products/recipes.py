"""Recipes: how each operand of a layer's three products is quantized."""

import dataclasses
import functools
from typing import Any

from jax_mxquant._arrays import arguments
from jax_mxquant._spec.formats import FormatLike, as_format
from jax_mxquant._spec.products import Rounding, Step


def _require(options: object, allowed: str, kind: Any, *fields: str) -> None:
    for field in fields:
        if not isinstance(value := getattr(options, field), kind):
            raise TypeError(f"{field} must be {allowed}; got {value!r}")


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """How one operand of one product is quantized. The options are those of `quantize`,
    but `scale_rule` is "rceil" by default.

    Blocks run along the product's last contraction axis. With `tiles` they are square, and also
    span the operand's last free axis, so a weight is the same forward and backward.
    """

    format: FormatLike
    _: dataclasses.KW_ONLY
    scale_rule: str | None = None
    round_mode: str = "rint"
    block_size: int | None = None
    tiles: bool = False

    def __post_init__(self) -> None:
        rule = arguments.as_scale_rule(self.scale_rule, as_format(self.format), default="rceil")
        scheme = arguments.as_scheme(1, self.format, -1, self.block_size, rule, self.round_mode)
        # Spellings and defaults are settled, so that equal quantizers compare equal.
        object.__setattr__(self, "format", scheme.format.name)
        object.__setattr__(self, "scale_rule", rule)
        object.__setattr__(self, "round_mode", scheme.round_mode)
        object.__setattr__(self, "block_size", scheme.blocks.size)
        _require(self, "a bool", bool, "tiles")


@dataclasses.dataclass(frozen=True)
class Product:
    """How the two operands of a product are quantized. None leaves one as it is.

    With `hadamard`, both first get the same rotation along the contraction axis, over 32 points or
    with NVFP4 16. That leaves the exact product as it is, and spreads an outlier over its block.
    """

    lhs: Quantizer | None = None
    rhs: Quantizer | None = None
    _: dataclasses.KW_ONLY
    hadamard: bool = False

    def __post_init__(self) -> None:
        _require(self, "a Quantizer or None", Quantizer | None, "lhs", "rhs")
        _require(self, "a bool", bool, "hadamard")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The three products of a layer. One that is not given stays unquantized.

    Attributes:
      forward: input (lhs) times weight (rhs).
      input_gradient: output gradient (lhs) times weight (rhs).
      weight_gradient: input (lhs) times output gradient (rhs).
    """

    forward: Product = Product()
    input_gradient: Product = Product()
    weight_gradient: Product = Product()

    def __post_init__(self) -> None:
        _require(self, "a Product", Product, "forward", "input_gradient", "weight_gradient")


def checked(recipe: Recipe | None) -> Recipe | None:
    if not isinstance(recipe, Recipe | None):
        raise TypeError(f"recipe must be a Recipe, such as MXFP8 or MXFP4; got {recipe!r}")
    return recipe


def is_stochastic(recipe: Recipe) -> bool:
    forward, gradients = steps(recipe, False, False)
    return any(r and r.is_stochastic for step in (forward, *gradients) for r in step.roundings)


def for_a_stored_weight(recipe: Recipe | None) -> Recipe:
    """What is left to do of a recipe, also where the weight had to be dequantized."""
    if recipe is None:
        return Recipe()
    products = recipe.forward, recipe.input_gradient
    return Recipe(*(dataclasses.replace(product, rhs=None) for product in products))


@functools.lru_cache(maxsize=256)
def steps(recipe: Recipe, input_is_stored: bool, weight_is_stored: bool) -> tuple[Step, Any]:
    """The forward step, and those for the gradients. A stored operand is not quantized again."""
    is_stored = {"input": input_is_stored, "weight": weight_is_stored, "gradient": False}

    def rounding(quantizer: Any, role: str, operand: str) -> Rounding | None:
        if quantizer is None or is_stored[operand]:
            return None
        options = quantizer.block_size, quantizer.scale_rule, quantizer.round_mode, quantizer.tiles
        return Rounding(as_format(quantizer.format), *options, role, is_weight=operand == "weight")

    def step(name: str, left: str, right: str) -> Step:
        product: Product = getattr(recipe, name)
        sizes = [as_format(each.format).block_size for each in (product.lhs, product.rhs) if each]
        roundings = (
            rounding(product.lhs, f"{name}.lhs", left),
            rounding(product.rhs, f"{name}.rhs", right),
        )
        return Step(roundings, min(sizes, default=32) if product.hadamard else 1)

    return step("forward", "input", "weight"), (
        step("input_gradient", "gradient", "weight"),
        step("weight_gradient", "input", "gradient"),
    )


_E4M3 = Product(Quantizer("e4m3fn"), Quantizer("e4m3fn"))
MXFP8 = Recipe(forward=_E4M3, input_gradient=_E4M3, weight_gradient=_E4M3)

# Of the scale rules, "floor" trains slightly best here: see docs/training.md.
_FP4_INPUT = Quantizer("e2m1", scale_rule="floor")
_FP4_WEIGHT = Quantizer("e2m1", scale_rule="floor", tiles=True)
# Stochastic rounding is unbiased only where nothing saturates, which "rceil" ensures.
_FP4_GRADIENT = Quantizer("e2m1", scale_rule="rceil", round_mode="stochastic")


def _four_bit_recipe(x: Quantizer, weight: Quantizer, gradient: Quantizer) -> Recipe:
    return Recipe(
        Product(x, weight), Product(gradient, weight), Product(x, gradient, hadamard=True)
    )


MXFP4 = _four_bit_recipe(_FP4_INPUT, _FP4_WEIGHT, _FP4_GRADIENT)
NVFP4 = _four_bit_recipe(
    Quantizer("nvfp4"), Quantizer("nvfp4", tiles=True), Quantizer("nvfp4", round_mode="stochastic")
)
