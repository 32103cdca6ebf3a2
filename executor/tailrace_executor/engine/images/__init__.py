"""Images in prompts: encoding them between steps, keeping their features, and putting those into a step."""
