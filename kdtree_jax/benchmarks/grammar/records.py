"""Made-up records, and their schema."""

from typing import Any

RECORDS = [
    "name: Mira Okafor; city: Lagos; age: 34; job: marine biologist; hobby: restoring old radios",
    "name: Tomas Lindqvist; city: Uppsala; age: 58; job: bridge inspector; hobby: baking rye bread",
    "name: Yuki Tanabe; city: Sapporo; age: 27; job: ski instructor; hobby: drawing city maps",
    "name: Rosa Delgado; city: Valparaiso; age: 45; job: harbour pilot; hobby: playing the cello",
    "name: Anil Mehra; city: Pune; age: 39; job: railway planner; hobby: growing chili peppers",
    "name: Claire Dubois; city: Nantes; age: 62; job: museum curator; hobby: long distance cycling",
    "name: Omar Haddad; city: Amman; age: 31; job: water engineer; hobby: collecting fountain pens",
    "name: Greta Novak; city: Brno; age: 23; job: piano tuner; hobby: climbing sandstone towers",
]


def record_schema(**text_limits: int) -> dict[str, Any]:
    text = {"type": "string", **text_limits}
    age = {"type": "integer", "minimum": 0, "maximum": 150}
    properties = {"name": text, "city": text, "age": age, "job": text, "hobby": text}
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
