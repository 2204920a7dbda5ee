import os
import random
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from known_envs import make_linear_env

from cpid.core.hashing import UNHASHABLE, compute_object_digest


class Factory:
    def __init__(self, price):
        self.price, self.lock = price, threading.Lock()

    def __call__(self):
        return self.price

    def create_env(self):
        return self.price


def evaluate_source(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["factory"]


FACTORIES = {
    "positional": lambda price: partial(dict, [("price", price)]),
    "list": lambda price: partial(dict, prices=[price]),
    "array": lambda price: partial(dict, prices=np.r_[np.zeros(5000), price, np.zeros(5000)]),
    "frame": lambda price: partial(dict, prices=pd.DataFrame({"price": [price], "name": ["a"]})),
    "module": lambda price: partial(dict, model=torch.nn.ParameterList([torch.tensor([price])])),
    "nested_partial": lambda price: partial(dict, pricing=partial(max, {price, "a", "b"})),
    "closure": lambda price: lambda: price,
    "default": lambda price: lambda *, value=price: value,
    "instance": Factory,
    "bound_method": lambda price: Factory(price).create_env,
    "constant": lambda price: evaluate_source(f"factory = lambda: [{price}]"),
    "global": lambda price: evaluate_source(f"prices = [{price}]; get = lambda: prices; factory = lambda: get()"),
    "class_attribute": lambda price: evaluate_source(f"class factory: price = {price}"),
    "method_body": lambda price: evaluate_source(f"class factory:\n def step(self): return {price}"),
    "operator": lambda price: evaluate_source(f"factory = lambda a, b: a {'+' if price < 1 else '*'} b"),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_digest_depends_on_value_and_not_on_identity(name):
    first, equal, different = (compute_object_digest(FACTORIES[name](price)) for price in (0.1, 0.1, 9.0))
    assert first == equal != different
    assert UNHASHABLE not in (first, different)


@pytest.mark.slow
def test_digest_is_equal_in_new_process():
    code = "from test_hashing import *; print(*(compute_object_digest(f(0.1)) for f in FACTORIES.values()))"
    path = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": "1"}
    digests = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()
    assert digests == [compute_object_digest(create(0.1)) for create in FACTORIES.values()]


def test_digest_is_unchanged_by_sampling_from_a_space():
    digest = compute_object_digest(make_linear_env)
    make_linear_env().action_space.sample()
    assert compute_object_digest(make_linear_env) == digest != UNHASHABLE


def test_digest_ignores_state_of_global_generators():
    factory = partial(max, random.choice, np.random.rand)
    digest = compute_object_digest(factory)
    random.random(), np.random.rand()  # noqa: NPY002
    assert compute_object_digest(factory) == digest != UNHASHABLE


def test_generator_is_unhashable():
    assert compute_object_digest(partial(next, (price for price in [0.1]))) == UNHASHABLE
