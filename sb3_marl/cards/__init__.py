"""Model cards: a team's folder for the Hugging Face Hub. Internal."""
