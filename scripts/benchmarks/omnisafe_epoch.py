"""Print the steps per CPU second of one epoch of OmniSafe's CPPOPID on PointGoal1, leaving out its start-up.

`training.py --omnisafe PYTHON` runs this under that Python, with `default` or `fastest` as its argument.
"""

import sys
import time

import omnisafe

# A fifth of its usual epoch, which takes minutes. Its epochs, and so its work for each step, are unchanged.
STEPS = 4000


def main() -> None:
    settings = {
        "train_cfgs": {"total_steps": STEPS},
        "algo_cfgs": {"steps_per_epoch": STEPS},
        "logger_cfgs": {"use_wandb": False, "use_tensorboard": False},
    }
    if sys.argv[1] == "fastest":
        # cpid's own epochs and minibatch, which leave the simulator as nearly all of the work.
        settings["train_cfgs"]["torch_threads"] = 1
        settings["algo_cfgs"] |= {"update_iters": 3, "batch_size": 2048}
    agent = omnisafe.Agent("CPPOPID", "SafetyPointGoal1-v0", custom_cfgs=settings)
    start = time.process_time()
    agent.learn()
    print(STEPS / (time.process_time() - start))


if __name__ == "__main__":
    main()
