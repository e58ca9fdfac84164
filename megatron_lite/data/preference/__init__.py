"""Preference data: a prompt with a chosen and a rejected reply, packed into samples of whole pairs."""
