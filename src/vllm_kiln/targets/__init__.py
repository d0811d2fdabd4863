"""What a GPU needs: profiles, architectures and kernel families."""
