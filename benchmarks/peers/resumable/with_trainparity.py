"""The case that TrainParity needs for `train.py`."""

import shutil
import sys

import torch
from trainparity.api import check_resume


class Case:
    name, split_step, total_step = "resumable", 2, 4

    def command(self, plan):
        if plan.resume_from is not None and plan.resume_from != self.checkpoint_path(plan.run_dir):
            plan.run_dir.mkdir(parents=True, exist_ok=True)
            shutil.copy(plan.resume_from, self.checkpoint_path(plan.run_dir))
        return [sys.executable, "train.py", str(plan.run_dir), str(plan.end_step)]

    def checkpoint_path(self, run_dir):
        return run_dir / "last.pt"

    def observe_checkpoint(self, path):
        return {name: part for name, part in torch.load(path).items() if name in ("model", "average")}


if __name__ == "__main__":
    print(check_resume("with_trainparity:Case").to_dict()["outcome"])
