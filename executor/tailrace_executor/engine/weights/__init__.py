"""Changes to a loaded model: new weights in place of the old, and giving its memory back for a while."""
