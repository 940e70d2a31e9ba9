"""Naive implementations of the built-in tasks. Each returns None for a target outside its domain."""


def is_dyck_word(word):
    stack = []
    for letter in word:
        if letter.islower():
            stack.append(letter)
        elif not stack or stack.pop() != letter.lower():
            return False
    return not stack


def list_repairs(target, is_valid):
    """Every even-length word that satisfies `is_valid` and is `target` with one insertion, leftmost first."""
    letters = set(target + target.swapcase())
    words = (
        target[:index] + letter + target[index:] for index in range(len(target) + 1) for letter in letters
    )
    return [word for word in words if len(word) % 2 == 0 and is_valid(word)]


def repair_palindrome(target):
    repairs = set(list_repairs(target, lambda word: word == word[::-1]))
    assert len(repairs) <= 1
    return repairs.pop() if repairs else None


def repair_dyck_word(target):
    repairs = list_repairs(target, is_dyck_word)
    return repairs[-1] if repairs else None


def extract_repeated_unit(target):
    unit_length = (target + target).index(target, 1)
    return target[:unit_length] if 2 <= unit_length < len(target) else None


ANSWER_FUNCTIONS = {
    "base": lambda target: target,
    "rev": lambda target: target[::-1],
    "even": lambda target: target[::-1] if len(target) % 2 else target,
    "odd": lambda target: "".join(letter for letter in dict.fromkeys(target) if target.count(letter) % 2),
    "sort": lambda target: "".join(sorted(target)),
    "pal": repair_palindrome,
    "case": str.swapcase,
    "period": extract_repeated_unit,
    "dyck": repair_dyck_word,
}
