"""What the client and the service both need. Nothing here touches the network or imports a framework."""
