"""What kvconn turns off or refuses on an older vLLM. docs/support.md has the same list."""

from typing import Any, NamedTuple

from kvconn.engines.vllm.compat.protocols import VllmConfig
from kvconn.engines.vllm.compat.version import installed, log, older_than


class Feature(NamedTuple):
    """Something that kvconn can do only from some version of vLLM on."""

    name: str
    since: str
    without: str  # What a user sees on the versions before.

    def __str__(self) -> str:
        return f"{self.name} is off before vLLM {self.since}: {self.without}"


SLEEP_MODE = Feature(
    "sleep mode", "0.33", "--enable-sleep-mode and --enable-cumem-allocator are refused"
)
THREAD_PROFILES = Feature(
    "profiling of background threads", "0.33", "a torch profile lacks the spans of transfers"
)
FEATURES = (
    SLEEP_MODE,
    THREAD_PROFILES,
    Feature("loading while the batch is full", "0.34", "a load waits for a place in the batch"),
    Feature("polling between steps", "0.35", "vLLM notices a load's end only when a step ends"),
)

# Runner V1 takes only the prompt of a request that it has not run before, so it would lose a first
# token. It may not mark a drafter's layers either, whose hooks come before their KV is final.
RUNNER_V1 = "the first token and streaming by layer are off under vLLM's model runner V1"


def features_off() -> list[Feature]:
    return [feature for feature in FEATURES if older_than(feature.since)]


def log_features_off(config: VllmConfig) -> None:
    for feature in features_off():
        log.info("kvconn: %s", feature)
    if uses_runner_v1(config):
        log.info("kvconn: %s", RUNNER_V1)


def has_runner_v1() -> bool:
    """Return whether vLLM may choose its old model runner, as it does for some settings."""
    return older_than("0.34")


def uses_runner_v1(config: Any) -> bool:
    return has_runner_v1() and not config.use_v2_model_runner


def check_settings(config: VllmConfig) -> None:
    """Raise ValueError if the engine has a setting that is unsafe on the installed version."""
    model = config.model_config
    if older_than(SLEEP_MODE.since) and (model.enable_sleep_mode or model.enable_cumem_allocator):
        raise ValueError(
            f"kvconn cannot use {SLEEP_MODE.name} on vLLM {installed()}, which would unmap the KV "
            "cache without telling a connector, while a transfer may be reading it. Remove "
            f"--enable-sleep-mode and --enable-cumem-allocator, or use vLLM {SLEEP_MODE.since} "
            "or later."
        )
