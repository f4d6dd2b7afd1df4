"""Write the kustomize bases from the chart: `python deploy/generate.py`, with helm on PATH."""

import re
import subprocess
from pathlib import Path

import yaml

HERE = Path(__file__).parent
CHART = HERE.parent / "helm"
_LARGE = ["--values", str(CHART / "values-31b-80gb.yaml"), "--set", "service.enabled=false,probes.enabled=false"]
# Bases that go together have different release names, and so each has its own service account.
BASES = {
    "service": ["layertap"],
    "service-with-probes": ["layertap", "--set", "probes.enabled=true"],
    "extraction": ["layertap-job", *_LARGE],
    "model": ["layertap-gpu", *_LARGE, "--set", "extraction.enabled=false,model.enabled=true"],
}
_HEADER = "# Generated from helm/ by deploy/generate.py. Change it in an overlay, as ../example does.\n"


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def generate(helm: str = "helm") -> dict[Path, str]:
    """Each file's text. Names lose their hashes, so that overlays can name what they patch."""
    files = {}
    for name, arguments in BASES.items():
        command = [helm, "template", arguments[0], str(CHART), *arguments[1:]]
        text = re.sub(r"-(extract|probes)-[0-9a-f]{8}\b", r"-\1", subprocess.check_output(command, text=True))
        objects = sorted(filter(None, yaml.safe_load_all(text)), key=lambda o: (o["kind"], o["metadata"]["name"]))
        folder = HERE / "kustomize" / name
        files[folder / "resources.yaml"] = _HEADER + yaml.dump_all(objects, Dumper=_Dumper, width=120)
        files[folder / "kustomization.yaml"] = _HEADER + "resources:\n  - resources.yaml\n"
    return files


if __name__ == "__main__":
    for path, text in generate().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
