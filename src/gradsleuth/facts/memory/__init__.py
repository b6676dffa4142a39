"""The facts about what holds memory, and the profile that `gradsleuth memory` records."""
