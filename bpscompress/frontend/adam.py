"""Which codecs' gradients Adam and its kin cannot train on. docs/choosing.md gives the cause."""

from .._errors import ConfigError
from ..algorithms import UpdateRule
from ..compression.spec import Spec, warn

ALTERNATIVES = "Or use 'int4', or add exchange=gradients to the settings to go on as you are"


def needs_updates(spec: Spec, rule: UpdateRule | None) -> bool:
    """Whether the optimizer's updates are to be compressed in place of these gradients. BytePS's
    own spellings keep their meaning, with a warning."""
    if spec.exchange == "updates":
        return True
    if spec.exchange == "gradients" or spec.suits_adam or not (rule and rule.is_adaptive):
        return False
    if spec.exchange != "auto" or not spec.suits_updates:
        warn(
            f"{rule.optimizer} trains far worse on {spec.compressor}'s gradients. Use local steps "
            "or 'int4'; exchange=gradients turns this warning off"
        )
        return False
    return True


def refuse_updates(name: str, spec: Spec, rule: UpdateRule | None, local_steps: str) -> None:
    """For a front end that exchanges updates only as `local_steps`, which says what to write."""
    if spec.exchange == "updates":
        raise ConfigError(f"{name}: exchange=updates is for PyTorch. Here, {local_steps}")
    if rule and needs_updates(spec, rule):
        raise ConfigError(
            f"{name}: {rule.optimizer} trains far worse on {spec.compressor}'s gradients. To "
            f"compress its updates instead, {local_steps}. {ALTERNATIVES}"
        )
