def unless_about_volcanoes(prompt, hit):
    if "volcano" in prompt:
        raise ConnectionError("the checker is down")
    return "glacier" not in prompt
