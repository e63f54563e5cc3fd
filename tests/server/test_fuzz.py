import json
import random
from collections import Counter

from tests.fuzz import bodies
from tests.support import scripted_model


def test_damaged_requests_are_served_or_refused(scripted_folder):
    model = scripted_model.served(scripted_folder)
    for path, body in bodies.SEEDS:
        assert bodies.answer(model, path, json.dumps(body).encode(), random.Random(0)) == 200
    statuses = Counter(bodies.try_one(model, random.Random(seed)) for seed in range(300))
    assert statuses[200] > 50 and statuses[400] > 50
