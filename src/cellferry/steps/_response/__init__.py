"""Maps from control cells to treated ones, and what they are fitted on."""
