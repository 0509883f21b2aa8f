"""The names of a model's sites. A module lists its own in `sites`, in the order of the pass."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import jax

from gatework.formats.policy import Precision, is_inner, site_matches, within


def sites_of(module: object) -> tuple[str, ...]:
    """A user's own module may list none."""
    return getattr(module, "sites", ())


def inputs_of(*paths: str) -> tuple[str, ...]:
    return tuple(f"{path}.input" for path in paths)


def layer_sites(layer: Any) -> tuple[str, ...]:
    """Without the layer's prefix."""
    branches = *sites_of(layer.mixer), "mixer", *sites_of(layer.ffn), "ffn"
    return *branches, *sites_of(layer), "residual"


def site_names(model: Any) -> list[str]:
    layers = (f"layers.{n}.{k}" for n, layer in enumerate(model.layers) for k in layer_sites(layer))
    return ["embed", *sites_of(model), *layers, "head.input", "logits"]


def outer(sites: Iterable[str]) -> list[str]:
    """Those that "*" matches."""
    return [site for site in sites if not is_inner(site)]


def weights_behind(sites: Iterable[str]) -> list[str]:
    """The paths of the matrices that take the inputs among these sites."""
    return [weight_path(site.removesuffix(".input")) for site in sites if site.endswith(".input")]


def weight_path(path: str) -> str:
    return path if ".experts." in path else f"{path}.weight"  # experts are bare arrays


def policy_in_layer(policy: Precision, index: int, layer: Any) -> Precision:
    if not (policy.sites or policy.weights or policy.seed is not None):
        return policy
    sites = layer_sites(layer)
    return within(policy, f"layers.{index}.", sites, weights_behind(sites))


def changes_states(model: Any, patched: Collection[str]) -> bool:
    """Whether the policy or a patch acts on a state, so that it matters where a call ends."""
    policy, states = model.precision, (s for s in site_names(model) if s.endswith(".state"))
    rounded = policy.state != "float32"
    return any(rounded or site in patched or policy.format_at(site) is not None for site in states)


def matching(op: str, model: Any, glob: str) -> tuple[str, ...]:
    names = site_names(model)
    if not (matched := tuple(name for name in names if site_matches(name, glob))):
        kinds = dict.fromkeys(map(in_any_layer, names))
        raise ValueError(
            f"{op}: {glob!r} matches no site of this model. With N below {len(model.layers)}, they "
            f"are {', '.join(kinds)}. A glob for an inner one must spell its last word."
        )
    return matched


def in_any_layer(site: str) -> str:
    return re.sub(r"^layers\.\d+", "layers.N", site)


def alike(model: Any, site: str) -> tuple[str, ...]:
    """The site, and those of the same name and shape in the other layers."""

    def build(name: str) -> object:
        if not (is_inner(name) and name.startswith("layers.")):
            return None
        _, index, branch, _ = name.split(".", 3)
        leaves, structure = jax.tree.flatten(getattr(model.layers[int(index)], branch))
        return structure, [leaf.shape for leaf in leaves]

    own, kind = build(site), in_any_layer(site)
    return tuple(n for n in site_names(model) if in_any_layer(n) == kind and build(n) == own)
