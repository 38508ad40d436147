"""Passages to copy and to edit. A language model wrote them for this benchmark."""

PASSAGES = [
    "The village library opens at nine on weekdays and closes early on Saturdays. Members may "
    "borrow up to six books for three weeks, and can renew them twice unless another reader has "
    "asked for them. The reading room upstairs holds local newspapers going back to the last "
    "century, along with maps of the old railway. Volunteers run a story hour for children every "
    "Wednesday morning, and the garden behind the building is open to visitors during the summer.",
    "To make the soup, soften two onions in butter over a low heat until they turn golden. Add "
    "the carrots, a little garlic and a pinch of salt, then pour in enough stock to cover "
    "everything. Let the pot simmer for about half an hour, stirring now and then so that nothing "
    "sticks. When the vegetables are tender, blend them until smooth and taste for seasoning. "
    "Serve it hot with fresh bread, or keep it in the fridge for up to three days.",
    "A glacier forms where more snow falls in winter than can melt during the following summer. "
    "Over many years the older layers are pressed into solid ice, which begins to creep downhill "
    "under its own weight. As it moves, the ice tears rocks from the ground and grinds the valley "
    "into a wide, rounded shape. When the climate warms and the glacier retreats, it leaves "
    "behind ridges of gravel and deep lakes that can last for thousands of years.",
    "Thank you for your letter about the delayed delivery of your order. The parcel left our "
    "warehouse on time, but it was sent to the wrong depot and stayed there over the weekend. We "
    "have now arranged for a courier to bring it to your address on Thursday afternoon. We have "
    "also refunded the cost of shipping, which should appear on your next statement. Please let "
    "us know if anything is missing or damaged when the box arrives.",
]
WORDS_BETWEEN_TYPOS = 12


def with_typos(text: str) -> str:
    """Swaps the second and third letters of a long word, at even distances."""
    words = text.split(" ")
    last = 0
    for index, word in enumerate(words):
        if index - last >= WORDS_BETWEEN_TYPOS and len(word) > 4 and word.isalpha():
            words[index] = word[0] + word[2] + word[1] + word[3:]
            last = index
    return " ".join(words)
