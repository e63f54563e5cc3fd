"""Chat prompts of two kinds: those whose answers mostly copy the prompt, and open ones."""

_HARBOUR = (
    "The harbour at Lorn was built in 1840 to shelter the herring fleet. Its northern wall is "
    "two hundred metres long and ends at a small iron lighthouse. When the herring moved away, "
    "the town turned to carrying slate, and later to ferrying visitors to the islands. Today "
    "about thirty boats are moored there, and the old customs house sells tickets and tea."
)
_BREAD = (
    "Mix the flour, the salt and the yeast in a large bowl. Add the warm water and stir until no "
    "dry flour remains. Cover the bowl and leave it overnight. In the morning, fold the dough "
    "twice, let it rest for an hour, and bake it in a hot covered pot for forty minutes."
)
_LETTER = (
    "Dear Tom, thank you for the parcel, which arrived on Monday. The children have already "
    "finished the puzzle and are asking for another. We hope that you can visit us in June, when "
    "the garden is at its best. Please tell us which train you will take, so that we can meet you."
)
_NOTICE = (
    "The libary will be closed on Friday while the heating is repaired. Books that are due on "
    "that day may be returned on Saturday without a fine. The reading group will meet in the "
    "town hall insted, at the usual time of seven o'clock."
)
_CODE = """\
def summarize(values):
    total = 0
    largest = None
    for value in values:
        total += value
        if largest is None or value > largest:
            largest = value
    return {"total": total, "largest": largest, "count": len(values)}
"""

PROMPTS = {
    "repeat or edit": [
        f"Repeat this passage exactly:\n\n{_HARBOUR}",
        f"Copy the following text word for word:\n\n{_BREAD}",
        f"Write this letter out again, but change Tom to Anna:\n\n{_LETTER}",
        f"Correct the spelling in this notice:\n\n{_NOTICE}",
        f"Rename the variable total to amount in this function:\n\n{_CODE}",
        f"Add a docstring to this function:\n\n{_CODE}",
    ],
    "open prose": [
        "Write a short story about a fox who is afraid of snow.",
        "Why is the sky blue?",
        "Describe a market town on a rainy morning.",
        "What should I think about before adopting a dog?",
        "Explain to a child how bees make honey.",
        "Write a paragraph on why people enjoy old maps.",
    ],
}
