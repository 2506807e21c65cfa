# Set-up. After `make lessons` it only prints your device. On Colab or Kaggle it also installs
# the package, for which it needs the git address of the repository that you got this lesson from.
import importlib.util
import subprocess
import sys
from pathlib import Path

REPOSITORY = ""

if importlib.util.find_spec("minitransformer") is None:
    if not REPOSITORY:
        raise RuntimeError("Set REPOSITORY above to the repository's git address, and run again.")
    checkout = Path("minitransformer-source").absolute()
    if not checkout.exists():
        subprocess.run(["git", "clone", "--quiet", REPOSITORY, checkout], check=True)
    # pip keeps the JAX that is already installed, if its version is supported.
    packages = [checkout, "anthropic", "openai", "ipywidgets"]
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *packages], check=True)
    sys.path.insert(0, str(checkout))  # which also holds the recorded results

from minitransformer.course.notebook import start

start()
