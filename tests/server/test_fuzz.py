import json
import random
from collections import Counter

from tests.support import fuzz, scripted_model


def test_damaged_requests_are_served_or_refused(scripted_folder):
    model = scripted_model.served(scripted_folder)
    for path, body in fuzz.SEEDS:
        assert fuzz.answer(model, path, json.dumps(body).encode(), random.Random(0)) == 200
    statuses = Counter(fuzz.try_one(model, random.Random(seed)) for seed in range(300))
    assert statuses[200] > 50 and statuses[400] > 50
