"""The log's line on how a job's tensors travel."""

from collections.abc import Mapping

from .._log import counted, listed, log
from ..compression.spec import Spec
from ..settings import Settings
from .catalog import Catalog, TensorMetadata


class Announcer:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._announced: set[Spec] = set()

    def is_news(self, spec: Spec) -> bool:
        return spec not in self._announced and (spec.lossy or not self._announced)

    def announce(
        self,
        tensors: Mapping[str, TensorMetadata | None],
        settings: Settings,
        servers: int,
    ) -> None:
        """Metadata of None is not known yet."""
        specs = {name: self._catalog.foreseen(name, metadata) for name, metadata in tensors.items()}
        if self._announced:
            news = {spec for spec in specs.values() if spec.lossy} - self._announced
            tensors = {name: metadata for name, metadata in tensors.items() if specs[name] in news}
        self._announced.update(specs.values())
        if tensors and settings.rank_info.rank == 0:
            log.info(
                "%s, %s, %s kernels; %s",
                counted(settings.rank_info.size, "worker"),
                counted(servers, "server") if servers else "no server",
                self._catalog.kernels,
                self._describe(tensors, settings.min_compress_bytes),
            )

    def _describe(self, tensors: Mapping[str, TensorMetadata | None], usual: int) -> str:
        groups: dict[Spec, list[str]] = {}
        exempt, sizes_unknown, threshold = 0, False, usual
        for name, metadata in tensors.items():
            spec = self._catalog.foreseen(name, metadata)
            if (declared := self._catalog.spec(name)).compressor != "none":
                threshold = declared.threshold(usual)
                sizes_unknown |= metadata is None and threshold > 0
            if spec.lossy:
                groups.setdefault(spec, []).append(name)
            else:
                exempt += 1
        source = "BYTEPS_MIN_COMPRESS_BYTES" if threshold == usual else "min_bytes"
        small = f"under {threshold:,} bytes ({source})"
        if not groups:
            asked = any(self._catalog.spec(name).compressor != "none" for name in tensors)
            return "nothing is compressed" + (f": every float tensor is {small}" if asked else "")
        parts = [f"{spec} on {listed(names, 3)}" for spec, names in groups.items()]
        if exempt:
            parts.append(f"{counted(exempt, 'tensor')} uncompressed")
        if sizes_unknown:
            parts.append(f"no codec {small}")
        return "; ".join(parts)
