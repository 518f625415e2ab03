"""From prompts to a scored batch of groups: rendering, sampling, credit and layout. Internal."""
