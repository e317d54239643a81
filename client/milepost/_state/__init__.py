"""Live objects to an item tree and back. Nothing here touches the network or imports a framework."""
