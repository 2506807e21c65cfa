# Run each cell with Shift+Enter, starting with this one. It installs the package if that is
# missing, as on Colab or Kaggle, and prints your device. A restart of the kernel forgets
# everything. After one, run the cells again from this one down.
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = ""  # the git address of the project


def fetch(folder):
    if Path("minitransformer.zip").exists():
        return shutil.unpack_archive("minitransformer.zip")
    address = REPOSITORY
    if not address and "google.colab" in sys.modules:
        address = input("Paste the project's git address, or press Enter if it has none: ").strip()
    if not address:
        raise RuntimeError(
            "This lesson needs the rest of the project. Download minitransformer.zip from the "
            "website's page 'Run it', put it beside this notebook (on Colab, upload it under "
            "Files), and run this cell again. Or set REPOSITORY above to the project's git address."
        )
    subprocess.run(["git", "clone", "--quiet", "--", address, folder], check=True)


def install(*packages):
    """Returns each package's version before, and after."""

    def versions():
        found = reversed(list(importlib.metadata.distributions()))  # so that the first one counts
        return {each.name.lower().replace("_", "-"): each.version for each in found if each.name}

    before = versions()
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *packages], check=True)
    return before, versions()


checkout = Path("minitransformer-source").absolute()
package = importlib.util.find_spec("minitransformer")
if package is None or package.origin is None:  # the second is just a folder of that name
    if not checkout.exists():
        fetch(checkout)
    old, new = install(checkout, "anthropic", "openai", "ipywidgets")
    # pip keeps a supported JAX. Another JAX needs its own plugin, or it would lose the accelerator.
    plugins = {"jax-cuda12-plugin": "cuda12", "jax-cuda13-plugin": "cuda13", "libtpu": "tpu"}
    extras = ",".join(extra for plugin, extra in plugins.items() if plugin in old)
    if extras and old.get("jax") != new["jax"]:
        _, new = install(f"jax[{extras}]=={new['jax']}")
    stale = [n for n in old if old[n] != new.get(n) and n.replace("-", "_") in sys.modules]
    if stale:
        raise RuntimeError(
            f"Installed, but Python still has the old {', '.join(stale)} loaded. "
            "Restart the kernel (on Colab: Runtime, Restart session), and run this cell again."
        )
if checkout.exists():
    sys.path.insert(0, str(checkout))  # which also holds the recorded results

from minitransformer.course.notebook import start

start()
