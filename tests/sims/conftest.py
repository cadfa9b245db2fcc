import os
from pathlib import Path

os.environ["ISAACSIM_ASSET_ROOT"] = str(Path(__file__).parents[1] / "assets" / "isaac-assets")
