"""A checkpoint's tensors under the model's names, which transformers may have changed since."""

import copy
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers import conversion_mapping, core_model_loading

from dsquant.errors import CheckpointError, DSQuantError
from dsquant.formats.packing import Packing
from dsquant.hf.experts import keys_by_expert
from dsquant.hf.files import Files
from dsquant.hf.foreign import ForeignFiles
from dsquant.hf.foreign.placing import packed_weights
from dsquant.hf.foreign.source import ForeignWeight
from dsquant.hf.model_tensors import own_names
from dsquant.kernels import weights as weight_kernels
from dsquant.tensors import QuantizedWeight
from dsquant.weights.selection import candidates

Read = Callable[[str], torch.Tensor]
Recipe = Callable[[Read], dict[str, torch.Tensor]]  # some of the model's tensors from stored ones

# Old checkpoints hold these, and models now compute them.
_COMPUTED = (
    r"rotary_emb\.inv_freq$",
    r"(^|\.)position_ids$",
    r"\.(attn|attention)\.(masked_)?bias$",
)


class Stored(Mapping[str, torch.Tensor]):
    """Reads a tensor when it is asked for. `headers` has each one's shape and dtype."""

    def __init__(self, files: Files | ForeignFiles, model: Any) -> None:
        self.folder, self.headers = files.folder, dict[str, torch.Tensor]()
        self.packings: dict[str, Packing] = {}
        self.decoded: list[str] = []  # packed by another library, and held in floats here
        self.transforms: list[Any] | None = None  # transformers', unless `save_model` wrote it
        self._read, self._recipes = files.read, dict[str, Recipe]()
        self._keys: dict[str, str] = {}  # of the tensors that are only renamed
        self._transposed: dict[str, str] = {}
        self._by_expert: dict[str, list[tuple[str, ...]]] = {}
        self._foreign: dict[str, ForeignWeight] = {}
        self._spare: dict[str, torch.Tensor] = {}
        packed_keys = files.packings.keys() if isinstance(files, ForeignFiles) else set()
        used: list[str] = []

        def header_of(key: str) -> torch.Tensor:
            used.append(key)
            return files.headers[key]

        for recipe in (self._as_saved if files.saved else self._converted)(files, model):
            used.clear()
            for name, header in recipe(header_of).items():
                if name in self._recipes:
                    raise CheckpointError(f"{self.folder} holds {name} twice, under two names")
                self._recipes[name], self.headers[name] = recipe, header
                self.decoded += [] if packed_keys.isdisjoint(used) else [name]
        if isinstance(files, ForeignFiles):
            stacks = {name for name, slot in candidates(model) if slot.is_stack}
            for name in self._transposed.keys() & stacks:
                if files.transpose(self._transposed[name]):
                    self._keys[name] = self._transposed[name]
            self._foreign = packed_weights(files, model, {**self._by_expert, **self._keys})
            self.packings = {name: weight.packing for name, weight in self._foreign.items()}
            self.decoded = [name for name in self.decoded if name not in self._foreign]

    def __getitem__(self, name: str) -> torch.Tensor:
        if weight := self._foreign.get(name):
            return QuantizedWeight(weight.packing, weight.repack())
        if name not in self._spare:  # a stored tensor may be split into several
            self._spare = self._recipes[name](self._read)
        return self._spare.pop(name)

    def experts(self, name: str) -> Iterator[torch.Tensor]:
        """The slices of a stack. Where the files hold them apart, one is read at a time."""
        if by_expert := self._by_expert.get(name):
            return (torch.cat([self._read(key) for key in keys]) for keys in by_expert)
        return iter(self[name].unbind())

    def __contains__(self, name: object) -> bool:
        return name in self._recipes

    def __iter__(self) -> Iterator[str]:
        return iter(self._recipes)

    def __len__(self) -> int:
        return len(self._recipes)

    def forget(self, name: str) -> None:
        del self._recipes[name], self.headers[name]
        self.packings.pop(name, None)

    def _as_saved(self, files: Files | ForeignFiles, model: Any) -> Iterator[Recipe]:
        plain, packed = dict.fromkeys(files.headers), files.saved.packed if files.saved else {}
        for key, name in own_names(model, packed).items():
            packing = self.packings[name] = Packing.from_dict(
                packed[key], f"{key} in {self.folder}"
            )
            is_flat = key in plain  # as save_pretrained writes it
            for stored in [key] if is_flat else (f"{key}.{part}" for part in packing.parts):
                if plain.pop(stored, True):
                    raise CheckpointError(f"{self.folder} lacks {stored}")
            yield functools.partial(self._packed, key, name, is_flat)
        yield from (functools.partial(_renamed, *pair) for pair in own_names(model, plain).items())

    def _packed(self, key: str, name: str, is_flat: bool, read: Read) -> dict[str, torch.Tensor]:
        packing = self.packings[name]
        if is_flat:
            parts = packing.unflatten(read(key))
        else:
            parts = {part: read(f"{key}.{part}") for part in packing.parts}
        weight_kernels.check(packing, parts, f"{key} in {self.folder}")
        return {name: QuantizedWeight(packing, parts)}

    def _converted(self, files: Files | ForeignFiles, model: Any) -> Iterator[Recipe]:
        loading: Any = core_model_loading
        transforms = conversion_mapping.get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        wanted, prefix = model.state_dict(), model.base_model_prefix
        sources: dict[str, list[tuple[str, str]]] = {}
        for key in sorted(files.headers, key=loading.dot_natural_key):  # experts 2, then 10
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            if name not in wanted:
                if not (isinstance(files, ForeignFiles) and files.is_empty_bias(key)):
                    yield functools.partial(_renamed, key, key)
            elif pattern is None:
                self._keys[name] = key
                yield functools.partial(_renamed, key, name)
            else:
                sources.setdefault(name, []).append((key, pattern))
        for name, keys in sources.items():
            (key, pattern), *_ = keys
            converter = by_pattern[pattern]
            self._by_expert[name] = keys_by_expert(converter, keys)
            yield functools.partial(self._convert, model, converter, name, keys)
            steps = [type(step).__name__ for step in converter.operations]
            if steps == ["Transpose"] and files.headers[key].shape != wanted[name].shape:
                self._transposed[name] = key
        self.transforms = transforms

    def _convert(
        self, model: Any, converter: Any, name: str, keys: list[tuple[str, str]], read: Read
    ) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(converter)
        for key, pattern in keys:
            converter.add_tensor(name, key, pattern, functools.partial(read, key))
        try:
            made = converter.convert(name, model=model, config=model.config)
        except DSQuantError:
            raise
        except (RuntimeError, ValueError, LookupError) as error:
            raise CheckpointError(
                f"cannot make {name} from {keys[0][0]} and the like in {self.folder}: {error}"
            ) from error
        tensors = {key: each[0] if isinstance(each, list) else each for key, each in made.items()}
        # A piece would keep the whole alive, and share its memory with the other pieces.
        return {key: tensor.clone() if len(made) > 1 else tensor for key, tensor in tensors.items()}


def _renamed(key: str, name: str, read: Read) -> dict[str, torch.Tensor]:
    return {name: read(key)}


def may_be_unused(model: Any, name: str) -> bool:
    patterns = (*_COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ()))
    buffers = dict(model.named_buffers(remove_duplicate=False))
    if name in buffers or f"{model.base_model_prefix}.{name}" in buffers:
        return True
    return any(re.search(pattern, name) for pattern in patterns)


def may_be_missing(model: Any, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())
