"""Keeps the per-module rules of a quantization config true when layers move or change.

A rule is the part of a config that gives a module its settings, or None for a dense module. The
order in which rules apply is that of src/formats/config.cpp.
"""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

Rule = dict[str, Any]


def rules_of(config: Mapping[str, Any]) -> Rules:
    method = str(config.get("quant_method") or config.get("method") or "").lower()
    if method == "compressed-tensors":
        return _Groups(config, method)
    is_awq = str(config.get("version")).lower().startswith("gem")
    return _Dynamic(config, method or ("awq" if is_awq else "gptq"))


def _exactly(names: Iterable[str]) -> str:
    return "|".join(f"{re.escape(name)}$" for name in names)


def _listed(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


class Rules:
    def __init__(self, config: Mapping[str, Any], method: str) -> None:
        self._config, self._method = dict(config), method
        self._changes: dict[str, Rule | None] = {}
        self._compile = functools.cache(re.compile)  # re's own cache is too small for some configs

    def rule_for(self, module: str) -> Rule | None:
        """According to the config as it was loaded."""
        raise NotImplementedError

    def candidates(self, module: str, scheme: Rule | None) -> list[Rule]:
        """Rules to try for a new weight, whose integer_scheme() is given."""
        raise NotImplementedError

    def config_of(self, rule: Rule) -> dict[str, Any]:
        """A short config that gives every module this rule."""
        raise NotImplementedError

    def _edit(self, config: dict[str, Any], dense: list[str]) -> None:
        raise NotImplementedError

    def assign(self, module: str, rule: Rule | None) -> None:
        if rule != self.rule_for(module):
            self._changes[module] = rule

    def edited(self, dense: list[str]) -> dict[str, Any]:
        """The config with the rules that were assigned. `dense` is every dense linear layer."""
        config = copy.deepcopy(self._config)
        if self._changes:
            self._edit(config, dense)
        return config

    def _sparing_changes(self, pattern: str) -> str:
        """The pattern, less the modules that are now quantized. Exclusions outrank other rules."""
        matches = self._compile(pattern).match
        spared = [
            name for name, rule in self._changes.items() if rule is not None and matches(name)
        ]
        return f"(?!{_exactly(spared)})(?:{pattern})" if spared else pattern


class _Dynamic(Rules):
    """A rule overrides keys of the config. Only GPTQ's readers all understand such rules."""

    def __init__(self, config: Mapping[str, Any], method: str) -> None:
        super().__init__(config, method)
        dynamic = config.get("dynamic")
        self._dynamic: dict[str, Any] = dynamic if isinstance(dynamic, dict) else {}
        lists = {"modelopt": ("ignore", "exclude_modules"), "fp8": ("ignored_layers",)}
        self._lists = [key for key in lists.get(method, ()) if key in config]
        if method == "quark":
            self._lists.append("exclude")
        elif not self._is_gptq and method != "modelopt":
            self._lists.append("modules_to_not_convert")
        self._excluded = {name for key in self._lists for name in _listed(config.get(key))}
        rules = [self._config, *(rule for rule in self._dynamic.values() if isinstance(rule, dict))]
        self._planar = next((rule for rule in rules if _needs_planes(rule)), None)

    @property
    def _is_gptq(self) -> bool:
        return self._method in ("gptq", "gptqmodel")

    def rule_for(self, module: str) -> Rule | None:
        if module in self._excluded or (module == "lm_head" and self._config.get(module) is False):
            return None
        found = [
            None if key.startswith("-:") else rule
            for key, rule in self._dynamic.items()
            if (rule is not None or key.startswith("-:"))
            and self._compile(re.sub(r"^[-+]:", "", key)).match(module)
        ]
        return None if None in found else next(iter(found), {})

    def candidates(self, module: str, scheme: Rule | None) -> list[Rule]:
        # A new weight has no calibrated scale for its input, which these configs promise.
        is_static = self._config.get("activation_scheme") == "static"
        if self._method in ("modelopt", "quark") or is_static:
            return []
        rule = self.rule_for(module) or {}
        if not self._is_gptq or scheme is None:
            return [rule]
        # One width of 5 to 7 bits would make every layer of the checkpoint planar.
        own = [scheme] if self._planar is not None or not _needs_planes(scheme) else []
        is_misnamed = scheme["desc_act"] and not (self._config | rule).get("desc_act")
        return own if is_misnamed else [rule, *own]

    def config_of(self, rule: Rule) -> dict[str, Any]:
        dynamic: dict[str, Any] = {"": rule}
        if self._planar is not None:
            dynamic["(?!)"] = {"bits": self._planar["bits"]}
        return self._config | {"dynamic": dynamic}

    def _edit(self, config: dict[str, Any], dense: list[str]) -> None:
        dynamic: dict[str, Any] = {}
        for name, rule in self._changes.items():
            if name == "lm_head" and (self._is_gptq or name in config):
                config[name] = rule is not None
            if rule is None and self._is_gptq:
                dynamic[f"-:{_exactly([name])}"] = {}
            elif rule or (rule is not None and self._dynamic):
                dynamic[f"+:{_exactly([name])}"] = rule
        for key, rule in self._dynamic.items():
            is_exclusion = key.startswith("-:")
            dynamic.setdefault(f"-:{self._sparing_changes(key[2:])}" if is_exclusion else key, rule)
        if dynamic:
            config["dynamic"] = dynamic
        now_dense = [name for name, rule in self._changes.items() if rule is None]
        for key in self._lists:
            kept = [name for name in _listed(config.get(key)) if self._changes.get(name) is None]
            # Without a list, Transformers leaves the head dense; with one, only what is listed.
            added = now_dense if kept or not now_dense else dense
            if kept or added or config.get(key):
                config[key] = list(dict.fromkeys([*kept, *added]))


def _needs_planes(settings: Mapping[str, Any]) -> bool:
    return str(settings.get("bits")) in ("5", "6", "7")


class _Groups(Rules):
    """compressed-tensors: a rule is one of the config_groups, without its targets."""

    def __init__(self, config: Mapping[str, Any], method: str) -> None:
        super().__init__(config, method)
        self._ignored = set(_listed(config.get("ignore")))
        self._by_target = {
            target: _without_targets(group)
            for group in (config.get("config_groups") or {}).values()
            if isinstance(group, dict) and group.get("weights")
            for target in _listed(group.get("targets"))
        }
        self._ignored_patterns = [name[3:] for name in self._ignored if name.startswith("re:")]
        self._patterns = sorted(name[3:] for name in self._by_target if name.startswith("re:"))

    def rule_for(self, module: str) -> Rule | None:
        def matches(pattern: str) -> bool:
            return self._compile(pattern).match(module) is not None

        if module in self._ignored or any(map(matches, self._ignored_patterns)):
            return None
        targets = (module, *(f"re:{pattern}" for pattern in filter(matches, self._patterns)))
        return next(filter(None, map(self._by_target.get, (*targets, "Linear"))), None)

    def candidates(self, module: str, scheme: Rule | None) -> list[Rule]:
        rules = []
        if (rule := self.rule_for(module)) is not None:
            inputs = rule.get("input_activations")
            needs_calibration = inputs and inputs.get("dynamic") is not True
            is_misnamed = scheme and scheme["desc_act"] != (
                rule["weights"].get("actorder") == "group"
            )
            if not needs_calibration and not is_misnamed:
                rules.append(rule)
        if scheme is not None:
            size = scheme["group_size"]
            weights = {"num_bits": scheme["bits"], "type": "int", "symmetric": scheme["sym"]}
            weights |= {"strategy": "group", "group_size": size} if size > 0 else {}
            weights |= {"strategy": "channel"} if size < 0 else {}
            weights |= {"actorder": "group"} if scheme["desc_act"] else {}
            fits_format = self._config.get("format") == "pack-quantized"
            rules.append(
                {"weights": weights} | ({} if fits_format else {"format": "pack-quantized"})
            )
        return rules

    def config_of(self, rule: Rule) -> dict[str, Any]:
        groups = {"group_0": rule | {"targets": ["Linear"]}}
        return self._config | {"config_groups": groups, "ignore": []}

    def _edit(self, config: dict[str, Any], dense: list[str]) -> None:
        config["ignore"] = [
            f"re:{self._sparing_changes(name[3:])}" if name.startswith("re:") else name
            for name in _listed(config.get("ignore"))
            if name not in self._changes
        ] + [name for name, rule in self._changes.items() if rule is None]
        self._exempt_from_transforms(config)
        groups = config["config_groups"] = config.get("config_groups") or {}
        for group in groups.values():
            group["targets"] = [t for t in _listed(group["targets"]) if t not in self._changes]
        for name, rule in self._changes.items():
            if rule is None:
                continue
            group = next((g for g in groups.values() if _without_targets(g) == rule), None)
            if group is None:
                free = next(n for n in range(len(groups) + 1) if f"group_{n}" not in groups)
                group = groups[f"group_{free}"] = rule | {"targets": []}
            group["targets"].append(name)
        config["config_groups"] = {key: group for key, group in groups.items() if group["targets"]}
        formats = [group.get("format") or config.get("format") for group in groups.values()]
        if len(set(formats)) > 1:
            config["format"] = "mixed-precision"
            for group, format in zip(groups.values(), formats, strict=True):
                group["format"] = format

    def _exempt_from_transforms(self, config: dict[str, Any]) -> None:
        """A layer that is saved dense has its transforms in its weight."""
        now_dense = [name for name, rule in self._changes.items() if rule is None]
        schemes = (config.get("transform_config") or {}).get("config_groups") or {}
        for place in (place for scheme in schemes.values() for place in scheme.get("apply") or ()):
            if place.get("location") in ("input", "output"):
                place["ignore"] = [*_listed(place.get("ignore")), *now_dense]


def _without_targets(group: Mapping[str, Any]) -> Rule:
    return {key: value for key, value in group.items() if key != "targets"}
