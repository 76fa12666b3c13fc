"""The cluster's state and rules. Commands, reports and the time go in; a plan comes out."""
