"""Text for the suites that bring their own."""

PASSAGE = (
    "The town library opens at nine on weekdays and at ten on Saturdays. Members may borrow up "
    "to twelve books for three weeks, and may renew each of them twice unless another reader is "
    "waiting. The reading room on the first floor has forty desks, and every desk has a lamp and "
    "a socket. Maps and old newspapers are kept in the basement, where a member of staff will "
    "fetch them on request. Children have a room of their own beside the garden, with a story "
    "hour every Wednesday afternoon. The library is closed on public holidays, but books can be "
    "returned at any time through the slot next to the main door. Lost cards are replaced free of "
    "charge once a year."
)
EDITS = ('"nine" to "eight" and "forty" to "sixty"', '"twelve" to "ten" and "garden" to "yard"')

_TOPICS = ("tides", "bread", "vaccines", "inflation", "glaciers", "chess", "batteries", "bees")
_ASKS = (
    "Explain {} in detail.",
    "Write a long story about {}.",
    "List ten facts about {}.",
    "Write an essay on the history of {}.",
)
# Any eight in a row have every topic and every kind of task.
QUESTIONS = [
    _ASKS[(turn + index) % len(_ASKS)].format(topic)
    for turn in range(len(_ASKS))
    for index, topic in enumerate(_TOPICS)
]
