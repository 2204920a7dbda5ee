import os
from pathlib import Path

import pytest

from cpid.config.validation import validate_config
from cpid.tabular import problems

MDP = "state,action,next_state,probability,reward,cost\na,x,a,1,1,0\na,y,b,1,2,1\nb,x,a,1,3,0\n"


def compute_digests(env, algo="vi", policy=None):
    evaluation = {"task": "evaluation", "algo": {"name": algo, "policy": policy}} if policy else {}
    return validate_config({"algo": {"name": algo}, "env": env} | evaluation).compute_input_digests()


def compute_file_digests(content, **settings):
    Path("mdp.csv").write_bytes(content.encode())
    os.utime("mdp.csv", (0, 0))  # As on a file system with coarse timestamps.
    return compute_digests({"name": "MdpFile", "path": "mdp.csv"}, **settings)


@pytest.mark.parametrize("algo", ["policy_iteration", "td", "pid_lagrangian"])
def test_mdp_digest_depends_on_content_not_formatting(algo):
    original = compute_file_digests(MDP, algo=algo)
    assert list(original) == ["env.path"]
    assert compute_file_digests(MDP.replace(",", ";").replace("\n", "\r\n"), algo=algo) == original
    for old, new in [("1,3,0", "1,4,0"), ("1,3,0", "1,3,1"), ("b,x,a", "b,x,b"), ("b,x", "b,y"), (",y,", ",z,")]:
        assert compute_file_digests(MDP.replace(old, new), algo=algo) != original


def test_policy_file_digest():
    digests = []
    for content in ("state,action\na,x\nb,x\n", "state;action\nb;x\na;x\n", "state,action\na,y\nb,x\n"):
        Path("policy.csv").write_text(content)
        digests.append(compute_file_digests(MDP, policy="policy.csv")["algo.policy"])
    assert digests[0] == digests[1] != digests[2]


def test_gymnasium_table_has_a_digest_and_builtin_mdp_has_none():
    small, large = (
        compute_digests({"name": "Gym", "id": "FrozenLake-v1", "kwargs": {"map_name": name}}) for name in ("4x4", "8x8")
    )
    assert small["env.id"] != large["env.id"]
    assert compute_digests({"name": "Garnet"}, policy="uniform") == {}


def test_unchanged_file_is_parsed_once():
    compute_file_digests(MDP)
    parse_count = problems._read_mdp_file.cache_info().misses
    compute_file_digests(MDP)
    assert problems._read_mdp_file.cache_info().misses == parse_count
